"""Rows are found wherever they are, going in and coming out."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import autobatch
from autobatch.testing import inject_oom, memory_limit
from tests.checks import assert_within_rounding, gradients, logged
from tests.guard.twins import Twins, batch_of, classify, mlp


class Mixing(nn.Module):
    """Takes (rows, time, features), and mixes time, so that only a split between rows is right."""

    def __init__(self, features=3):
        super().__init__()
        self.cell, self.head = nn.GRU(features, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


def sequences(rows, time=5):
    return torch.randn(rows, time, 3) * torch.arange(1.0, rows + 1)[:, None, None]


def classes(rows):
    return torch.randint(4, (rows,))


def tensor_dict():
    from tensordict import TensorDict

    return [TensorDict({"x": sequences(8), "inner": {"y": classes(8)}}, batch_size=[8])]


# For each: the step's arguments, and its loss.
INPUTS = {
    "a further argument with rows": (lambda: [sequences(8), classes(8)], lambda m, x, y: F.cross_entropy(m(x), y)),
    "one without, of the same length": (
        lambda: [sequences(4), classes(4), torch.rand(4)],
        lambda m, x, y, weight: F.cross_entropy(m(x), y, weight),
    ),
    "a table with as many entries as rows": (
        lambda: [(sequences(8), torch.randint(8, (8,))), torch.randn(8, 4)],
        lambda m, batch, table: F.mse_loss(m(batch[0]), table[batch[1]]),
    ),
    "a list of four samples": (lambda: [list(sequences(4))], lambda m, items: m(torch.stack(items)).square().mean()),
    "a list of three samples of three steps": (
        lambda: [list(sequences(3, 3))],
        lambda m, items: m(torch.stack(items)).square().mean(),
    ),
    "a dictionary for each row": (
        lambda: [[{"x": x, "y": int(y)} for x, y in zip(sequences(20), classes(20), strict=True)]],
        lambda m, rows: F.cross_entropy(m(torch.stack([r["x"] for r in rows])), torch.tensor([r["y"] for r in rows])),
    ),
    "six views": (
        lambda: [[sequences(8) for _ in range(6)]],
        lambda m, views: sum(F.mse_loss(m(views[0]), m(view)) for view in views[1:]),
    ),
    "time first": (lambda: [sequences(8, 12).transpose(0, 1)], lambda m, x: m(x.transpose(0, 1)).square().mean()),
    "time first, as long as it is wide": (
        lambda: [(sequences(6, 6).transpose(0, 1), classes(6))],
        lambda m, batch: F.cross_entropy(m(batch[0].transpose(0, 1)), batch[1]),
    ),
    "as many boxes as images": (
        lambda: [{"x": sequences(4), "boxes": list(torch.randn(4, 4, 4))}],
        lambda m, batch: (m(batch["x"])[:, None] - torch.stack(batch["boxes"])).cumsum(1).abs().mean(),
    ),
    "TensorDict": (tensor_dict, lambda m, batch: F.cross_entropy(m(batch["x"]), batch["inner", "y"])),
}


@pytest.mark.parametrize("name", INPUTS)
def test_rows_are_found_and_accumulated(name):
    (make, loss), model = INPUTS[name], Mixing()
    arguments, plain = make(), copy.deepcopy(model)
    loss(plain, *arguments).backward()
    step = autobatch.train_step(model)(lambda *arguments: loss(model, *arguments))
    with inject_oom(model.head, above=2) as fault, logged() as log:
        step(*arguments)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate"), log
    assert_within_rounding(gradients(model), gradients(plain))


def test_a_packed_sequence():
    model, lengths = Mixing(), [3, 5, 1, 4, 4, 2]
    batch = rnn.pack_sequence([torch.randn(length, 3) for length in lengths], enforce_sorted=False), classes(6)
    twins = Twins(model, lambda model, batch: F.cross_entropy(model.head(model.cell(batch[0])[1][0]), batch[1]))
    with inject_oom(model.head, above=2) as fault, logged() as log:
        twins.step(batch)
    twins.plain_step(batch)
    assert (bool(fault.fired), twins.step.strategy) == (True, "accumulate"), log
    assert_within_rounding(list(model.parameters()), list(twins.plain.parameters()))


@pytest.mark.parametrize("layer", ["GCNConv", "SAGEConv", "GATConv"])
def test_a_batch_of_graphs(layer):
    from torch_geometric import data
    from torch_geometric import nn as geometric

    def loss(model, batch):
        nodes = model[0](batch.x, batch.edge_index).tanh()
        return F.cross_entropy(model[1](geometric.global_mean_pool(nodes, batch.batch)), batch.y)

    graphs = [data.Data(torch.randn(n, 3), torch.randint(n, (2, 2 * n)), y=classes(1)) for n in range(3, 9)]
    model, batch = nn.ModuleList([getattr(geometric, layer)(3, 8), nn.Linear(8, 4)]), data.Batch.from_data_list(graphs)
    plain, step = copy.deepcopy(model), autobatch.train_step(model)(lambda batch: loss(model, batch))
    loss(plain, batch).backward()
    with inject_oom(model[1], above=2) as fault, logged() as log:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate"), log
    assert_within_rounding(gradients(model), gradients(plain))


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Sequential(nn.Linear(3, 512), nn.Tanh(), nn.Linear(512, 3)) for _ in range(12)))


def segments(model, batch):
    scores = model(batch["x"])[0]
    return torch.stack(
        [part.mean().square() for part in scores.tensor_split(batch["cu_seq_lens"][1:-1].tolist())]
    ).mean()


def flat_ctc(model, batch):
    scores = model(batch[0]).cumsum(1).log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(scores, batch[1], torch.full((len(batch[0]),), 32), batch[2])


def images_for_some_rows(model, batch):
    pictures = model(batch["pixel_values"]).mean(1)
    return (model(batch["x"]).mean(1).index_add(0, batch["owner"], pictures)).square().mean()


WITHOUT_ROWS = {
    "padding-free": (lambda: {"x": torch.randn(1, 256, 3), "cu_seq_lens": torch.tensor([0, 9, 100, 256])}, segments),
    "flat targets": (lambda: (torch.randn(8, 32, 3), torch.randint(1, 3, (36,)), torch.arange(1, 9)), flat_ctc),
    "images for some rows": (
        lambda: {"x": torch.randn(6, 16, 3), "pixel_values": torch.randn(9, 16, 3), "owner": torch.randint(6, (9,))},
        images_for_some_rows,
    ),
    "an object": (lambda: mock.Mock(x=torch.randn(256, 3)), lambda model, batch: model(batch.x).square().mean()),
}


@pytest.mark.parametrize("name", WITHOUT_ROWS)
def test_a_batch_with_no_known_split_runs_whole(name):
    (make, loss), model = WITHOUT_ROWS[name], Deep()
    batch, plain = make(), copy.deepcopy(model)
    loss(plain, batch).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))
    with memory_limit("4MiB") as fault:
        step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))


def test_multiple_of_suits_a_step_that_needs_even_sizes():
    def paired(model, batch):
        assert len(batch[0]) % 2 == 0
        return classify(model, batch)

    twins = Twins(loss=paired, limit=7, multiple_of=2)
    assert_within_rounding([twins.step(batch_of(22))], [twins.plain_step(batch_of(22))])
    assert (twins.step.strategy, twins.sizes) == ("accumulate", [22, 12, 6, 6, 6, 4])


def test_the_size_to_start_from_spares_the_errors_and_is_no_ceiling():
    twins = Twins(limit=12, micro_batch_size=5)
    twins.step(batch_of(48))
    assert (twins.sizes, twins.step.stats.recoveries) == ([5] * 9 + [3], 0)
    for _ in range(12):
        twins.step(batch_of(48))
    assert twins.step.micro_batch_size == 12


def test_the_users_split_is_not_called_just_to_count_rows():
    sizes = []

    def split(batch, size):
        sizes.append(size)
        return zip(batch[0].split(size), batch[1].split(size), strict=True)

    twins = Twins(limit=4, split=split)
    twins.step(batch_of(8))
    sizes.clear()
    twins.step(batch_of(12))
    assert sizes == [3]


def joined(function, batch, model, failing, strategy="accumulate", **options):
    step = autobatch.infer_step(model, **options)(function)
    with inject_oom(failing, above=4) as fault, logged() as log:
        output = step(batch)
    assert (bool(fault.fired), step.strategy) == (True, strategy), log
    return output


def test_each_output_is_joined_as_it_was_made():
    model, batch = nn.ModuleList([nn.LSTM(3, 4, num_layers=4, batch_first=True)]), (sequences(16, 4), classes(16))
    batch[1][:5] = -100

    def evaluate(batch):
        output, (hidden, _) = model[0](batch[0])
        scores, is_counted = output[:, -1], batch[1] >= 0
        guesses, loss = scores.argmax(1), F.cross_entropy(scores, batch[1])
        confusion = (F.one_hot(batch[1].clamp(min=0), 4) * is_counted[:, None]).T @ F.one_hot(guesses, 4)
        return {
            "hidden": hidden,
            "tokens": output.argmax(-1).tolist(),
            "array": scores.numpy(),
            "loss": loss,
            "loss as a number": loss.item(),
            "right": (guesses == batch[1]).sum(),
            "rows": len(scores),
            "confusion": confusion,
            "largest": scores.max(),
            "smallest of each": scores.amin(0),
            "any": (scores > 0.1).any(),
            "mean of each": scores.mean(0),
            "constant": torch.arange(4),
            "epoch": 3,
        }

    with torch.no_grad():
        expected = evaluate(batch)
    torch.testing.assert_close(joined(evaluate, batch, model, model[0]), expected)


@pytest.mark.parametrize("statistic", [torch.median, torch.std, lambda x: x.argmax(), lambda x: x.mean().exp()])
def test_what_cannot_be_combined_makes_the_step_run_whole(statistic):
    model, batch = Mixing(), sequences(16)
    output = joined(lambda batch: statistic(model(batch)), batch, model, model.head, "chunk")
    torch.testing.assert_close(output, statistic(model(batch)))


def test_pad_value_and_the_users_own_join():
    model, batch = mlp(), (batch_of(8)[0], torch.arange(1, 9))

    def ragged(batch):
        return rnn.pad_sequence(
            [row.repeat(int(n)) for row, n in zip(model(batch[0]), batch[1], strict=True)], True, -1
        )

    torch.testing.assert_close(joined(ragged, batch, model, model, pad_value=-1), ragged(batch))
    assert joined(lambda batch: {len(model(batch[0]))}, batch, model, model, join=list) == [{4}, {4}]


@settings(max_examples=40)
@given(rows=st.integers(3, 6), data=st.data())
def test_nested_batches_whose_other_dimensions_equal_the_rows(rows, data):
    """Every other axis is mixed, so any split but the right one gives another result."""
    torch.manual_seed(0)
    shapes = data.draw(st.lists(st.lists(st.sampled_from([rows, 2]), max_size=2), min_size=1, max_size=3))
    axes = [data.draw(st.integers(0, len(shape))) for shape in shapes]
    tensors = [torch.randn(*shape[:axis], rows, *shape[axis:]) for shape, axis in zip(shapes, axes, strict=True)]
    wrap, unwrap = data.draw(
        st.sampled_from(
            [
                (tuple, list),
                (list, list),
                (lambda items: {"a": dict(enumerate(items)), "name": "x"}, lambda batch: list(batch["a"].values())),
            ]
        )
    )
    model, out_axis = nn.Sequential(nn.Linear(1, rows), nn.Tanh()), data.draw(st.integers(0, 1))

    def function(batch):
        parts = [each.movedim(axis, 0) for each, axis in zip(unwrap(batch), axes, strict=True)]
        features = sum(part.reshape(len(part), -1).cumsum(1).sin().sum(1, keepdim=True) for part in parts)
        return model(features).cumsum(1).movedim(0, out_axis)

    step = autobatch.infer_step(model, exact=True)(function)
    with inject_oom(model[0], above=2) as fault:
        output = step(wrap(tensors))
    assert fault.fired
    torch.testing.assert_close(output, function(wrap(tensors)))


class Embedding(nn.Sequential):
    def forward(self, batch):
        return super().forward(torch.as_tensor(batch if isinstance(batch, np.ndarray) else batch["x"]))


@pytest.mark.parametrize(
    "make", [lambda: torch.randn(8, 5, 3).numpy(), lambda: tensor_dict()[0]], ids=["array", "TensorDict"]
)
def test_the_modules_inside_one_that_takes_an_object_with_a_shape_are_chunked(make):
    model, batch = Embedding(Mixing()), make()
    (plain := copy.deepcopy(model))(batch).std(0).mean().backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch).std(0).mean())
    with inject_oom(model[0].head, above=2) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    assert_within_rounding(gradients(model), gradients(plain))
