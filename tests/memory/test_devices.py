import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.memory.accelerator import AcceleratorMemory
from autobatch.memory.backends import memory_of
from tests.rigs import card, referee
from tests.rigs.pool import ROOT, launcher
from tests.workloads import ON_GPU, SMALL, MiB


@pytest.mark.referee
@pytest.mark.parametrize("name", SMALL)
def test_the_cpus_peak_agrees_with_the_referee_to_the_byte(name):
    work, memory = SMALL[name][0](), memory_of(torch.device("cpu"))
    work.train(8)
    start, held = memory.in_use_bytes(), referee.live()
    with memory.measure() as usage:
        peak = referee.peak_of(lambda: work.train(8))
    assert usage.peak_bytes - start == peak - held


@pytest.mark.referee
def test_the_profiler_is_emptied_at_each_update_and_loses_nothing():
    memory, held = memory_of(torch.device("cpu")), []

    def steps():
        for mebibytes in (3, 2, 4):
            held.append(torch.empty(mebibytes * MiB, dtype=torch.uint8))
            memory.run_update(lambda: held.pop(0) if len(held) > 1 else None)

    start, live = memory.in_use_bytes(), referee.live()
    stopping = mock.patch.object(torch.autograd, "_disable_profiler", wraps=torch.autograd._disable_profiler)
    with stopping as stops, memory.measure() as usage:
        peak = referee.peak_of(steps)
    assert (usage.peak_bytes - start, peak - live, stops.call_count) == (6 * MiB, 6 * MiB, 4)


@pytest.mark.cuda
def test_a_gpus_trace_agrees_with_its_allocator_and_spares_the_users_history():
    work, memory = ON_GPU["heavy-mlp"][0](), memory_of(torch.device("cuda"))
    torch.cuda.memory._record_memory_history("all", context=None)
    try:
        torch.empty(12_345, device="cuda")
        with memory.measure(trace=True) as usage:
            work.train(3)
        assert usage.trace.peak_bytes() == usage.tensor_peak_bytes
        history = torch.cuda.memory._snapshot()["device_traces"][0]
        assert any(entry["size"] == 4 * 12_345 for entry in history)
    finally:
        torch.cuda.memory._record_memory_history(None)


@pytest.mark.cuda
def test_memory_limit_bounds_the_reserved_bytes():
    work = ON_GPU["heavy-mlp"][0]()
    card.fresh()
    report = autobatch.tune(work.model, work.loader(), memory_limit="2GiB")
    assert report.limited_by == "memory_limit"
    assert 0.85 * 2048 * MiB < report.peak_bytes <= 0.95 * 2048 * MiB


def driven_as(module, step):
    """A search on the CPU that takes its figures from a made-up accelerator module."""
    backend = mock.patch("autobatch.distributed.model.memory_of", lambda _: AcceleratorMemory(torch.device("mps")))
    random_state = mock.patch("autobatch.state.inventory.RandomGenerators")
    autograd = mock.patch("autobatch.recovery.cleanup._flush_autograd_queue")
    model = nn.Linear(2, 2)
    with backend, random_state, autograd, mock.patch.object(torch, "mps", module):
        return autobatch.tune(model, DataLoader(torch.ones(5000, 2)), step=lambda x: step(model, x), headroom=0)


def test_a_device_that_spills_instead_of_raising_is_judged_by_its_peak():
    rows = [0]
    module = SimpleNamespace(recommended_max_memory=lambda: 700 * MiB, driver_allocated_memory=lambda: rows[0] * MiB)

    def step(model, batch):
        rows[0] = len(batch)
        return model(batch).sum()

    report = driven_as(module, step)
    assert 690 <= report.batch_size <= 700
    assert max(trial.batch_size for trial in report.trials) <= 700


def test_a_device_with_no_working_figures_gets_the_descent():
    def broken(*_):
        raise RuntimeError("INTERNAL ASSERT FAILED")

    def step(model, batch):
        if len(batch) > 77:
            raise RuntimeError("MPS backend out of memory")
        return model(batch).sum()

    report = driven_as(SimpleNamespace(mem_get_info=broken, max_memory_reserved=broken), step)
    assert (report.batch_size, report.limit_bytes) == (77, None)


ASYNC_ALLOCATOR = """
import torch, autobatch
from tests.rigs import card

card.set_up()
model = torch.nn.Linear(1024, 1024).cuda()
loader = torch.utils.data.DataLoader(torch.ones(1, 1024).expand(4096, -1))
print(torch.cuda.get_allocator_backend(), autobatch.find_batch_size(model, loader, memory_limit="1GiB"))
print(torch.cuda.get_per_process_memory_fraction() >= 1)
"""


@pytest.mark.slow
def test_the_cuda_malloc_async_allocator():
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    command = [*launcher("cuda"), sys.executable, "-c", ASYNC_ALLOCATOR]
    finished = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=100, check=False
    )
    assert finished.stdout.split() == ["cudaMallocAsync", "4096", "True"], finished.stderr


@pytest.mark.parametrize(("kind", "before"), [("mps", 1.7), ("xpu", 0.9)])
def test_other_accelerators_are_capped_through_their_memory_fraction(kind, before):
    fractions = []
    module = SimpleNamespace(
        recommended_max_memory=lambda: 1000, set_per_process_memory_fraction=lambda share, *_: fractions.append(share)
    )
    if kind == "xpu":
        module.get_per_process_memory_fraction = lambda _: before
    with mock.patch.object(torch, kind, module), AcceleratorMemory(torch.device(kind)).capped(250):
        assert fractions == [0.25]
    assert fractions == [0.25, before]
