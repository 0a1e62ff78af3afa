"""Loaders as people have them."""

import itertools

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import autobatch
from tests.checks import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = torch.arange(120.0).view(30, 4)


def stateful(*args, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


class Stream(data.IterableDataset):
    """Keeps its position, as a resumable stream does."""

    position = 0

    def __iter__(self):
        while self.position < len(ROWS):
            self.position += 1
            yield ROWS[self.position - 1]


class Buckets:
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(torch.arange(30).roll(self.epoch).view(6, 5).tolist())


class Tagged(DataLoader):
    def __init__(self, dataset, tag, **options):
        super().__init__(dataset, **options)
        self.tag = tag


def seeded():
    return torch.Generator().manual_seed(0)


# For each: how to build it, and the most samples that a batch can have.
LOADERS = {
    "shuffled": (lambda: DataLoader(ROWS, 4, shuffle=True), 30),
    "subset": (lambda: DataLoader(ROWS, 4, sampler=data.SubsetRandomSampler(range(3, 23), seeded())), 20),
    "weighted": (lambda: DataLoader(ROWS, 4, sampler=data.WeightedRandomSampler([1] * 30, 50)), 50),
    "distributed": (lambda: DataLoader(ROWS, 4, sampler=data.DistributedSampler(ROWS, 2, 1)), 15),
    "batch sampler": (lambda: DataLoader(ROWS, batch_sampler=data.BatchSampler(data.RandomSampler(ROWS), 4, True)), 30),
    "custom batch sampler": (lambda: DataLoader(ROWS, batch_sampler=Buckets()), 30),
    "ready batches": (lambda: DataLoader(ROWS.split(4), batch_size=None), 30),
    "stream": (lambda: DataLoader(Stream(), 4), 30),
    "persistent workers": (
        lambda: DataLoader(ROWS, 4, True, num_workers=1, persistent_workers=True, pin_memory=True),
        30,
    ),
    "stateful": (lambda: stateful(ROWS, 4, shuffle=True, generator=seeded()), 30),
    "prepared": (lambda: prepare_data_loader(DataLoader(ROWS, 4), num_processes=2, process_index=0), 15),
    "list": (lambda: list(ROWS.split(4)), 30),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_search_does_not_disturb_an_epoch_in_progress(name):
    build, most = LOADERS[name]
    epochs = []
    for searches in (False, True):
        torch.manual_seed(0)
        model, loader = nn.Linear(4, 2), build()
        batches = iter(loader)
        first = next(batches)
        if searches:
            report = autobatch.tune(model, loader)
            assert (report.batch_size, report.limited_by) == (most - (name == "stream") * 4, "data")
        epochs.append([first, *batches, *loader])
    assert_identical(*epochs)


def test_a_saved_position_is_not_used_up():
    loader = stateful(ROWS, 4, shuffle=True, generator=seeded())
    batches = iter(loader)
    next(batches)
    resumed = stateful(ROWS, 4, shuffle=True, generator=seeded())
    resumed.load_state_dict(loader.state_dict())
    assert autobatch.find_batch_size(nn.Linear(4, 2), resumed) == 30
    assert_identical(list(resumed), list(batches))


def test_a_hugging_face_stream():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"input": ROWS.tolist()}).to_iterable_dataset().with_format("torch")
    loader = DataLoader(stream, 4)
    batches = iter(loader)
    next(batches)
    position = stream.state_dict()
    assert autobatch.find_batch_size(nn.Linear(4, 2), loader) == 30
    assert stream.state_dict() == position
    assert len(list(batches)) == 7


class Wrapping(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: DataLoader(Wrapping(rows), 4)])
def test_a_one_shot_iterator_is_refused_untouched(wrap):
    rows = (row for row in ROWS)
    with pytest.raises(autobatch.InvalidArgumentError, match=r"one-shot.*Nothing was taken"):
        autobatch.find_batch_size(nn.Linear(4, 2), wrap(rows))
    assert len(list(rows)) == 30


def test_a_stream_that_draws_on_an_iterator_out_of_sight_is_reported():
    rows = iter(ROWS)

    class Hidden(data.IterableDataset):
        def __iter__(self):
            yield from itertools.islice(rows, 100)

    report = autobatch.tune(nn.Linear(4, 2), DataLoader(Hidden(), 4))
    assert "30 samples were read" in str(report.notes)


@pytest.mark.parametrize("kind", [DataLoader, stateful, lambda rows, **options: Tagged(rows, "x", **options)])
def test_resizing_keeps_every_setting(kind):
    settings = {
        "sampler": data.RandomSampler(ROWS),
        "num_workers": 2,
        "collate_fn": torch.stack,
        "pin_memory": True,
        "drop_last": True,
        "timeout": 9,
        "worker_init_fn": print,
        "generator": seeded(),
        "prefetch_factor": 3,
        "persistent_workers": True,
        "in_order": False,
    }
    loader = kind(ROWS, batch_size=4, multiprocessing_context="fork", **settings)
    resized = autobatch.resize_loader(loader, 7)
    assert type(resized) is type(loader)
    assert (resized.batch_size, loader.batch_size, len(resized)) == (7, 4, 4)
    assert resized.dataset is ROWS
    for name in (*settings, "multiprocessing_context", "tag"):
        assert getattr(resized, name, None) == getattr(loader, name, None)


@pytest.mark.parametrize("name", ["shuffled", "distributed", "batch sampler", "stream"])
def test_a_resized_loader_yields_that_size(name):
    assert len(next(iter(autobatch.resize_loader(LOADERS[name][0](), 7)))) == 7


class Stubborn(DataLoader):
    def __init__(self, dataset, **_):
        super().__init__(dataset, 4)


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (LOADERS["custom batch sampler"][0], "batch_sampler, a Buckets.*Build it again with a batch size of 7"),
        (LOADERS["ready batches"][0], "batch_size=None"),
        (LOADERS["prepared"][0], r"accelerator\.prepare\(autobatch\.resize_loader"),
        (LOADERS["list"][0], "needs a DataLoader"),
        (lambda: Stubborn(ROWS), "does not use the batch size"),
    ],
)
def test_what_cannot_be_resized_says_why_and_what_to_do(build, why):
    with pytest.raises(autobatch.InvalidArgumentError, match=why):
        autobatch.resize_loader(build(), 7)


class ClassesInARow(torch.utils.data.SequentialSampler):
    batch_size = 8


@pytest.mark.parametrize(("old", "new", "is_warned"), [(8, 12, True), (8, 8, False), (4, 12, False)])
def test_a_sampler_that_was_made_for_the_old_size_is_warned_of(old, new, is_warned, caplog):
    autobatch.resize_loader(DataLoader(range(48), old, sampler=ClassesInARow(range(48))), new)
    assert ("ClassesInARow still has batch_size=8" in caplog.text) == is_warned
