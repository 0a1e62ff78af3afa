"""Batches as people have them."""

from collections import namedtuple
from dataclasses import dataclass

import numpy
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding

from autobatch.data.batches import UnsplittableBatchError, layout_of
from autobatch.data.structure import leaves

Pair = namedtuple("Pair", "inputs targets")


@dataclass(frozen=True)
class Record:
    inputs: torch.Tensor
    names: list
    temperature: float = 0.5


def table(rows, *shape):
    return torch.tensor(rows, dtype=torch.float32).view(-1, *[1] * len(shape)).expand(-1, *shape)


def ragged(rows):
    return [torch.full((row + 1, 4), row) for row in rows]


BUILDERS = {
    "tensor": lambda rows: table(rows, 3),
    "tuple": lambda rows: (table(rows, 3), table(rows)),
    "collated list": lambda rows: [table(rows, 3), table(rows, 3)],
    "views and labels": lambda rows: [[table(rows, 3), table(rows, 3)], table(rows)],
    "named tuple": lambda rows: Pair(table(rows, 3), numpy.array(rows)),
    "encoding": lambda rows: BatchEncoding({"input_ids": table(rows, 3), "labels": table(rows, 3)}),
    "dataclass": lambda rows: Record(table(rows, 3), [f"name {row}" for row in rows]),
    "strings": lambda rows: [f"text {row}" for row in rows],
    "token lists": lambda rows: {"ids": [[row] * (row + 1) for row in rows]},
    "ragged tensors": ragged,
    "like tensors": lambda rows: [torch.full((3,), row) for row in rows],
    "detection": lambda rows: (
        tuple(torch.full((3, row + 2, 5), row) for row in rows),
        tuple({"boxes": boxes} for boxes in ragged(rows)),
    ),
    "shared entries": lambda rows: {
        "nested": {"x": table(rows, 3)},
        "scale": torch.tensor(2.0),
        "mask": torch.ones(1, 3),
        "size": (224, 224),
        "phase": "train",
        "nothing": None,
    },
}


def plain(batch):
    return [(path, leaf.tolist() if hasattr(leaf, "tolist") else leaf) for path, leaf in leaves(batch)]


@pytest.mark.parametrize("name", BUILDERS)
def test_a_micro_batch_is_the_batch_that_its_rows_would_have_made(name):
    build = BUILDERS[name]
    batch = build([0, 1, 2, 3, 4, 5, 6])
    layout = layout_of(batch)
    micro_batch = layout.take(batch, slice(2, 5))
    assert layout.rows == 7
    assert type(micro_batch) is type(batch)
    assert plain(micro_batch) == plain(build([2, 3, 4]))
    assert plain(batch) == plain(build([0, 1, 2, 3, 4, 5, 6]))


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("rows", [[0], [0, 1], [0, 1, 2]])
def test_a_small_last_batch_is_read_like_the_first(name, rows):
    build = BUILDERS[name]
    layout = layout_of(build(rows), layout_of(build(list(range(7)))))
    assert layout.rows == len(rows)
    assert plain(layout.take(build(rows), slice(1))) == plain(build([0]))


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ({"x": torch.ones(8, 4), "edge_index": torch.ones(2, 20)}, r"batch\['edge_index'\] has 2 rows"),
        ((torch.ones(8), {"deep": [torch.ones(2), torch.ones(3)]}), r"batch\[1\]\['deep'\] has 2 rows"),
        ({"y": torch.ones(2), "views": [torch.ones(2, 3)] * 2}, r"batch\['views'\].*samples or a list of fields"),
        ({"text": pack_sequence([torch.ones(2)] * 4)}, r"batch\['text'\] is a PackedSequence"),
        ((torch.eye(3).to_sparse(),), r"batch\[0\] is a nested or sparse"),
        (7, "no tensor or list"),
    ],
)
def test_what_would_take_a_guess_is_refused_by_name(batch, named):
    with pytest.raises(UnsplittableBatchError, match=named):
        layout_of(batch)
