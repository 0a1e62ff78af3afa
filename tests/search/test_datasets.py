"""A search reads samples in this process, which must not change what the loader's workers will get."""

import logging
import os

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

import autobatch
from tests.checks import logged


class Records(Dataset):
    """Reads the next record of a file, which each worker is meant to open for itself."""

    def __init__(self, path):
        self.path, self.is_open, self.files = path, False, {}

    def __len__(self):
        return 16

    def __getitem__(self, _):
        if not self.is_open:
            self.is_open, self.files["data"] = True, os.open(self.path, os.O_RDONLY)
        return torch.tensor([float(os.read(self.files["data"], 1)[0])])


class Scaling:
    def __init__(self):
        self.batches = 0

    def __call__(self, samples):
        self.batches += 1
        return default_collate(samples) * self.batches


WRAPPED = {
    "plain": lambda data: data,
    "nested": lambda data: Subset(ConcatDataset([Subset(data, range(16))]), range(16)),
}


@pytest.mark.parametrize("search", [autobatch.find_batch_size, autobatch.budget_sampler])
@pytest.mark.parametrize("wrapped", WRAPPED.values(), ids=WRAPPED)
def test_workers_get_the_data_set_as_it_was(search, wrapped, tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(256)) * 16)
    loader = DataLoader(wrapped(Records(tmp_path / "data")), 4, collate_fn=Scaling(), num_workers=1)
    expected = torch.cat(list(loader))
    with logged(logging.WARNING) as log:
        search(nn.Linear(1, 1), loader)
    assert (torch.cat(list(loader)).tolist(), log) == (expected.tolist(), [])


class Shards(Dataset):
    """Keeps one shard open."""

    def __init__(self):
        self.shard, self.rows = None, None

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if self.shard != index // 4:
            if self.rows is not None:
                self.rows.zero_()
            self.shard, self.rows = index // 4, torch.arange(4.0)[:, None] + index // 4 * 4
        return self.rows[index % 4].clone()


def test_an_object_that_was_replaced_does_not_come_back():
    loader = DataLoader(Shards(), 4, num_workers=1)
    assert loader.dataset[1] == 1
    autobatch.tune(nn.Linear(1, 1), loader)
    assert torch.cat(list(loader)).flatten().tolist() == list(range(16))


def test_without_workers_a_collate_functions_count_is_named():
    with logged(logging.WARNING) as log:
        autobatch.tune(nn.Linear(1, 1), DataLoader(Shards(), 4, collate_fn=Scaling()))
    assert ["changed `batches`, which it does not put back" in line for line in log] == [True]
