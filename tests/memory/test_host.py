"""The host's memory: containers, workers, and never getting killed."""

from types import SimpleNamespace
from unittest import mock

import numpy
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.memory import host
from tests.workloads import Images, MiB


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))


CGROUP_V2 = {
    "membership": "0::/pod/box\n",
    "pod/box/memory.max": "max",
    "pod/memory.max": 300 * MiB,
    "pod/memory.current": 250 * MiB,
    "pod/memory.stat": f"anon 1\ninactive_file {50 * MiB}\n",
}
CGROUP_V1 = {
    "membership": "5:cpu:/\n4:memory:/docker/not-mounted-inside\n",
    "memory/memory.limit_in_bytes": 300 * MiB,
    "memory/memory.usage_in_bytes": 250 * MiB,
    "memory/memory.stat": f"total_inactive_file {50 * MiB}\n",
}
THROTTLED = CGROUP_V2 | {
    "pod/memory.max": 900 * MiB,
    "pod/memory.high": 300 * MiB,
    "pod/memory.stat": f"active_file {30 * MiB}\ninactive_file {20 * MiB}\n",
}


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2, THROTTLED])
def test_a_containers_limit_counts(files, tmp_path, monkeypatch):
    write(tmp_path, files)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert (host.total_bytes(), host.available_bytes()) == (300 * MiB, 90 * MiB)


def host_with(nbytes):
    return mock.patch.object(psutil, "virtual_memory", lambda: SimpleNamespace(available=nbytes, total=2**34))


def tiny_model():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))


@pytest.mark.referee
def test_the_default_limit_is_what_the_host_can_give():
    with host_with(200 * MiB):
        report = autobatch.tune(tiny_model(), DataLoader(Images(128)))
    assert report.limited_by == "host_memory"
    assert 100 * MiB < 2 * report.batch_size * 3 * 128 * 128 * 4 < 200 * MiB  # two batches are held while loading


@pytest.mark.referee
def test_memory_that_is_not_in_tensors_is_refused_rather_than_granted():
    model, granted = nn.Linear(4, 2), []

    def step(batch):
        granted.append(numpy.empty(len(batch) * 16 * MiB, numpy.uint8).nbytes)
        return model(batch).sum()

    with host_with(400 * MiB):
        report = autobatch.tune(model, DataLoader(torch.ones(1000, 4)), step=step)
    assert any("Unable to allocate" in (trial.error or "") for trial in report.trials)
    assert 200 * MiB < max(granted) < 600 * MiB


@pytest.mark.referee
def test_batches_that_workers_prefetch_count_against_the_host():
    with pytest.warns(UserWarning, match="worker processes"):
        loader = DataLoader(Images(128), num_workers=psutil.cpu_count() + 6)
    with host_with(200 * MiB):
        report = autobatch.tune(tiny_model(), loader)
    assert report.limited_by == "host_memory"
    assert 100 * MiB < (2 * loader.num_workers + 2) * report.batch_size * 3 * 128 * 128 * 4 < 200 * MiB


@pytest.mark.cuda
def test_the_host_can_be_the_limit_for_a_model_on_the_gpu():
    with host_with(200 * MiB):
        report = autobatch.tune(tiny_model().cuda(), DataLoader(Images(128), num_workers=2))
    assert report.limited_by == "host_memory"
    assert 100 * MiB < 7 * report.batch_size * 3 * 128 * 128 * 4 < 200 * MiB
