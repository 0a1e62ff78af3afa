"""A size must last beyond the trial's first steps: once the allocator has settled, and however it was compiled."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autobatch
from autobatch.search.together import confirm
from tests.distributed.test_guard import everyones
from tests.distributed.wrapping import ddp
from tests.rigs import card, referee
from tests.workloads import MiB, survives

ROWS = [torch.ones(999, 1)]


def growing_step(model, optimizer, steps, grows=lambda: True):
    """It takes 1, 2 and then 3 MiB a row. `steps` gets the rows and the number of each."""

    def step(batch):
        taken = max((int(state["step"]) for state in optimizer.state.values()), default=0)
        steps.append((len(batch), taken))
        torch.empty(len(batch) * MiB * (1 + min(taken, 2) * grows()), dtype=torch.uint8, device="cuda")
        return model(batch.cuda()).sum()

    return step


@pytest.mark.cuda
def test_a_trial_goes_on_while_the_allocators_cache_grows():
    model, steps = nn.Linear(1, 1).cuda(), []
    step = growing_step(model, optimizer := torch.optim.AdamW(model.parameters()), steps)
    card.fresh()
    size = autobatch.find_batch_size(model, ROWS, step=step, optimizer=optimizer, memory_limit="1GiB")
    assert 200 < size < 1024 / 3
    assert max(taken for rows, taken in steps if rows == size) == 3


@pytest.mark.cuda
def test_so_does_the_trial_of_a_size_from_the_cache(tmp_path):
    model, has_changed = nn.Linear(1, 1).cuda(), []
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"step": growing_step(model, optimizer, [], lambda: bool(has_changed)), "optimizer": optimizer}
    options |= {"memory_limit": "1GiB", "max_batch_size": 300, "cache": tmp_path / "c"}
    card.fresh()
    assert autobatch.find_batch_size(model, ROWS, **options) == 300
    has_changed.append(True)
    assert 200 < autobatch.find_batch_size(model, ROWS, **options) < 300


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_all_ranks_go_on_while_the_cache_of_any_grows():
    model, steps, together = ddp(nn.Linear(1, 1).cuda(), None), [], []
    optimizer = torch.optim.AdamW(model.parameters())
    step = growing_step(model, optimizer, steps, lambda: bool(together) and dist.get_rank() == 1)
    card.fresh()
    with mock.patch("autobatch.search.together.confirm", lambda *given: together.append(True) or confirm(*given)):
        report = autobatch.tune(model, ROWS, step=step, optimizer=optimizer, memory_limit="1GiB")
    assert 150 < report.batch_size < 1024 / 3
    last_step = max(taken for rows, taken in steps if rows == report.batch_size)
    assert everyones((report.batch_size, last_step, report.tightest_rank)) == [(report.batch_size, 3, 1)] * 2


@pytest.mark.cuda
def test_a_compiled_size_that_passes_only_while_compiling_is_lowered():
    """As when a compilation's own allocations happen to leave the cache in a better state than training finds."""
    model, faults = torch.nn.Linear(8, 8).cuda(), []
    optimizer = torch.optim.AdamW(model.parameters())

    def backend(graph, inputs):
        first_steps = []

        def run(*inputs):
            rows = max(len(tensor) for tensor in inputs if tensor.ndim == 2)
            first_steps.append(not optimizer.state)
            if sum(first_steps) > 1 and rows > 90:
                faults.append(rows)
                torch.empty(2**40, dtype=torch.uint8, device="cuda")
            return graph(*inputs)

        return run

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, dynamic=False)
    size = autobatch.find_batch_size(compiled, [torch.ones(100, 8)], optimizer=optimizer)
    assert faults
    assert 80 <= size <= 90
    for _ in range(5):
        compiled(torch.ones(size, 8).cuda()).sum().backward()


class Littering:
    """A compiler whose first run of a graph leaves 1 KiB a row in a reference cycle, as a graph break does.

    Its first compilation of a size also makes so many objects that Python collects them, unless told not to.
    """

    def __init__(self, device):
        self.device, self.compiled_sizes = device, []

    def __call__(self, graph, inputs):
        rows = max(len(tensor) for tensor in inputs if tensor.ndim == 2)
        is_cached = rows in self.compiled_sizes
        self.compiled_sizes.append(rows)
        cycle = [torch.empty(rows * 1024, dtype=torch.uint8, device=self.device)]
        cycle.append(cycle)
        gc.collect()  # into the oldest generation
        del cycle
        if not is_cached:
            _ = [[] for _ in range(300_000)]
        return graph


def littering_model(device):
    torch.compiler.reset()
    net = nn.Sequential(nn.Linear(1, 256), nn.Linear(256, 1)).to(device)
    return torch.compile(net, backend=(compiler := Littering(device)), dynamic=False), compiler


def train(model, rows, device, width=1):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        model(torch.ones(rows, width, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.referee
def test_room_is_left_for_the_garbage_of_compiling():
    model, compiler = littering_model("cpu")
    rows, thresholds = [torch.ones(1, 1).expand(50_000, 1)], gc.get_threshold()
    held = referee.live()
    size = autobatch.find_batch_size(model, rows, step=lambda x: model(x).sum(), memory_limit=held + 16 * MiB)
    assert (referee.live() - held, gc.get_threshold()) == (pytest.approx(0, abs=MiB), thresholds)
    torch.compiler.reset()
    assert 0.85 * 16 * MiB < referee.peak_of(lambda: train(model, size, "cpu")) - held <= 16 * MiB
    assert compiler.compiled_sizes[-2:] == [size, size]


@pytest.mark.cuda
@pytest.mark.whole_card
def test_on_a_gpu_too_and_the_report_says_so():
    model, compiler = littering_model("cuda")
    with card.leaving(1024 * MiB):
        report = autobatch.tune(model, [torch.ones(1, 1).expand(10**6, 1)], step=lambda x: model(x.cuda()).sum())
        assert "Compiling leaves" in report.notes[-1]
        assert compiler.compiled_sizes[-1] == report.batch_size
        torch.compiler.reset()
        card.fresh()
        torch.cuda.reset_peak_memory_stats()
        assert survives(train, model, report.batch_size, "cuda")
        assert torch.cuda.max_memory_reserved() > 0.8 * 1024 * MiB


@pytest.mark.referee
def test_the_guard_collects_that_garbage_before_the_update():
    model, compiler = littering_model("cpu")
    optimizer, held_at_updates = torch.optim.SGD(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: held_at_updates.append(referee.live()))
    step, batch = autobatch.train_step(model, optimizer)(lambda x: model(x).sum()), torch.ones(4096, 1)
    compiler.compiled_sizes.append(len(batch))
    held = referee.live()
    step(batch)
    with mock.patch("gc.collect") as collect:
        step(batch)
    assert (compiler.compiled_sizes, collect.called) == ([4096] * 2, False)
    assert max(held_at_updates) - held < MiB


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.whole_card
def test_a_size_found_under_inductor_lasts_when_compiled_anew():
    torch.compiler.reset()
    model = torch.compile(nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 8)).cuda(), dynamic=False)
    with card.leaving(2 * card.GiB):
        report = autobatch.tune(model, [torch.ones(1, 8).expand(10**6, 8)], step=lambda x: model(x.cuda()).sum())
        assert [trial.batch_size for trial in report.trials if trial.fits].count(report.batch_size) >= 2
        torch.compiler.reset()
        card.fresh()
        torch.cuda.reset_peak_memory_stats()
        assert survives(train, model, report.batch_size, "cuda", 8)
        assert torch.cuda.max_memory_reserved() > 0.75 * 2 * card.GiB, (report.trials, report.notes)
