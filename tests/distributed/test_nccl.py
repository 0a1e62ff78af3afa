"""Recoveries and searches through ProcessGroupNCCL. On the stand-in, a mismatched call fails a test."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import autobatch
from autobatch.distributed.collectives import intercepted
from autobatch.distributed.coordinator import current_coordinator
from autobatch.distributed.placeholders import describe, issue_placeholder
from tests.checks import assert_within_rounding, no_rank_times_out, oom, wait_until, weights
from tests.distributed import sweep
from tests.distributed.test_guard import everyones
from tests.distributed.wrapping import TENSOR_PARALLEL, batch_for, build, ddp
from tests.rigs import card
from tests.rigs.pool import EXIT_ON_PURPOSE
from tests.workloads import MiB

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


def run_out():
    torch.empty(2**42, dtype=torch.uint8, device="cuda")


class RunsOutAt(TorchDispatchMode):
    """Makes the allocator fail in the nth operator, of those that come before the update."""

    def __init__(self, nth):
        super().__init__()
        self.nth, self.seen, self.is_armed = nth, 0, True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # torch loses a Python error that is raised inside DDP's final callback.
        is_in_callback = torch._C._current_graph_task_id() != -1 and torch._C._current_autograd_node() is None
        if self.is_armed and not is_in_callback and func.namespace == "aten" and not func.is_view:
            self.seen += 1
            if self.seen == self.nth:
                run_out()
        return func(*args, **(kwargs or {}))


def train(name, failing_step=None, nth=0):
    model, _, optimizer = build(name, "cuda")
    step, modes = autobatch.train_step(model, optimizer)(sweep.loss_of(model)), []
    optimizer.register_step_pre_hook(lambda *_: setattr(modes[-1], "is_armed", False))
    for index in range(3):
        batch = sweep.batch_here(name, index).cuda()
        modes.append(RunsOutAt(nth if index == failing_step else 0))
        with modes[-1]:
            step(batch)
    return weights(model), [mode.seen for mode in modes], step.stats.recoveries


def check_sweep(name, count):
    train(name)  # NCCL is warmed up once
    expected, counts, _ = train(name)
    chance, counts, recoveries = random.Random(name), everyones(counts), 0
    for _ in range(count):
        rank, index = chance.randrange(dist.get_world_size()), chance.randrange(3)
        nth = chance.randint(1, counts[rank][index]) * (rank == dist.get_rank())
        actual, seen, recovered = train(name, index, nth)
        assert seen[index] >= nth
        recoveries += recovered
        if not card.IS_DRY:
            assert_within_rounding(actual, expected)
    assert recoveries >= count / 2  # a failure while the state is saved needs no retry


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name", ["ddp", "ddp-static", "ddp-unused", "fsdp1", "fsdp1-prefetch", "fsdp2", TENSOR_PARALLEL]
)
def test_any_operator_may_fail_on_one_rank(name):
    check_sweep(name, 10)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["fsdp1-hybrid", "fsdp2-hybrid"])
def test_hybrid_meshes(name):
    check_sweep(name, 5)
    model, _, optimizer = build(name, "cuda", width=512)
    loader, limit = DataLoader(batch_for(0, 1, 512).expand(200_000, -1)), (384 if dist.get_rank() == 2 else 512) * MiB
    card.fresh()
    report = autobatch.tune(model, loader, optimizer=optimizer, memory_limit=limit)
    assert everyones((report.batch_size, report.tightest_rank)) == [(report.batch_size, 2)] * 4


def collectives(device):
    rank, size = dist.get_rank(), dist.get_world_size()

    def ones(*shape):
        return torch.ones(*shape, device=device)

    calls = {
        "all-gather": lambda: dist.all_gather([ones(3) for _ in range(size)], ones(3)),
        "into a tensor": lambda: dist.all_gather_into_tensor(ones(3 * size), ones(3)),
        "reduce-scatter": lambda: dist.reduce_scatter_tensor(ones(3), ones(3 * size)),
        "maximum": lambda: dist.all_reduce(ones(2).long(), dist.ReduceOp.MAX),
        "reduce": lambda: dist.reduce(ones(2), 1),
        "broadcast": lambda: dist.broadcast(ones(2), 1),
        "gather": lambda: dist.gather(ones(2), None if rank else [ones(2) for _ in range(size)]),
        "scatter": lambda: dist.scatter(ones(2), None if rank else [ones(2) for _ in range(size)]),
        "all-to-all": lambda: dist.all_to_all_single(ones(2 * size), ones(2 * size)),
        "uneven": lambda: dist.all_to_all_single(ones(2 * (rank + 1), 2), ones(3, 2), [rank + 1] * 2, [1, 2]),
    }
    only_nccl = {
        "premultiplied": lambda: dist.reduce_scatter_tensor(ones(3), ones(3 * size), dist._make_nccl_premul_sum(0.5)),
        "uneven all-gather": lambda: dist.all_gather([ones(1), ones(2)], ones(rank + 1)),
        "uneven lists": lambda: dist.all_to_all([ones(rank + 1), ones(rank + 1)], [ones(1), ones(2)]),
    }
    return calls | (only_nccl if device == "cuda" else {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_placeholder_matches_the_real_collective(device):
    """gloo raises at a mismatch, and the stand-in counts it."""
    for name, issue in collectives(device).items():
        for leader in range(2):
            described = []
            with intercepted(lambda call, found=described: found.append(describe(call)) or call.result()):
                issue()
            (description,) = everyones(described)[leader]
            if dist.get_rank() == leader:
                issue()
            else:
                issue_placeholder({leader: description}, dist.group.WORLD, torch.device(device)).wait()
            torch.cuda.synchronize()
            assert not card.nccl_counter("mismatches").value, name


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp2-compiled"])
@no_rank_times_out()
def test_a_peer_that_waits_for_the_device_while_it_holds_the_gil(name):
    model, _, optimizer = build(name, "cuda")
    store, is_armed = dist.PrefixStore(name, dist.distributed_c10d._get_default_store()), []
    for module in model.modules() if name == "fsdp2" else ():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(3.0)

    @autobatch.train_step(model, optimizer)
    def step(batch):
        if is_armed and dist.get_rank() == 1 and is_armed.pop():
            store.wait(["blocking"])
            wait_until(lambda: not card.IS_DRY or card.is_a_rank_waiting_with_gil())
            raise oom()
        loss = model(batch).mean()
        if is_armed and is_armed.pop():
            torch.UntypedStorage(64 * MiB, device="cuda")  # so that the allocator's retry has something to free
            dist.all_reduce(batch, async_op=True)
            with pytest.raises(torch.OutOfMemoryError):
                store.set("blocking", ""), torch.UntypedStorage(2**42, device="cuda")
        return loss

    for _ in range(2):  # DDP's second step begins by waiting for the others
        step(batch_for(0).cuda())
    before = card.nccl_counter("waits_with_gil").value
    is_armed.append(True)
    step(batch_for(1).cuda())
    assert step.stats.recoveries == 1
    assert card.nccl_counter("waits_with_gil").value > before or dist.get_rank() or not card.IS_DRY


@pytest.mark.ranks(2)
@pytest.mark.spoils_workers
def test_nccl_takes_its_buffers_before_the_cache_fills_the_card():
    group = dist.new_group()
    model = ddp(torch.nn.Linear(1024, 1024, device="cuda"), None, process_group=group, bucket_cap_mb=None)
    card.nccl_counter("buffer_bytes").value = 32 * MiB

    @autobatch.train_step(model)
    def step(batch):
        loss = model(batch).mean()
        torch.empty(torch.cuda.mem_get_info()[0] - 8 * MiB if card.IS_DRY else 0, dtype=torch.uint8, device="cuda")
        return loss

    step(torch.ones(2, 1024, device="cuda"))
    assert step.stats.steps == 1


@pytest.mark.ranks(2)
@pytest.mark.spoils_workers
def test_a_device_side_assert_after_an_abort_is_not_retried():
    model, _, optimizer = build("ddp", "cuda")

    @autobatch.train_step(model, optimizer)
    def step(batch):
        if dist.get_rank():
            raise oom()
        wait_until(lambda: current_coordinator()._log.is_aborted)
        raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(autobatch.RankFailedError if dist.get_rank() else RuntimeError, match="device-side assert"):
        step(batch_for(0).cuda())


@pytest.mark.ranks(2)
@pytest.mark.spoils_workers
@pytest.mark.parametrize("reads_the_loss", [False, True])
def test_a_dead_peer_is_named_and_no_wait_for_the_device_outlasts_it(reads_the_loss):
    model, net, optimizer = build("fsdp2", "cuda")

    @autobatch.train_step(model, optimizer)
    def step(batch):
        loss = model(batch).mean()
        return loss, reads_the_loss and loss.item()

    step(batch_for(0).cuda())
    if dist.get_rank():
        net.units[0].register_forward_hook(lambda *_: os._exit(EXIT_ON_PURPOSE))
    with pytest.raises(autobatch.RankFailedError, match="Rank 1 died"):
        step(batch_for(1).cuda())
