"""The guard, when one rank fails alone."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import autobatch
from autobatch.distributed.collectives import intercepted
from autobatch.distributed.coordinator import current_coordinator
from autobatch.distributed.placeholders import describe
from autobatch.distributed.side_group import SideGroup
from autobatch.testing import inject_oom
from tests.checks import (
    assert_identical,
    assert_within_rounding,
    gradients,
    no_rank_times_out,
    oom,
    wait_until,
    weights,
)
from tests.distributed import sweep
from tests.distributed.wrapping import (
    CONFIGURATIONS,
    WRAPPERS,
    Net,
    batch_for,
    build,
    no_sync,
    offload_on_cpu,
    slow_but_for_plain,
)
from tests.rigs import card
from tests.rigs.pool import EXIT_ON_PURPOSE


def on_rank(rank, module, **options):
    return inject_oom(module if dist.get_rank() == rank else nn.Identity(), **options)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", slow_but_for_plain(CONFIGURATIONS))
@offload_on_cpu()
def test_any_allocation_may_fail_on_one_rank(name):
    assert sweep.sweep(name, sweep.sample(1 if "compiled" in name else 8, seed=name))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name",
    slow_but_for_plain(
        [
            "ddp",
            "ddp-bucket-view",
            "ddp-unused",
            "fsdp1",
            "fsdp1-orig",
            "fsdp1-orig-half",
            "fsdp1-grad-op",
            "fsdp2",
            "fsdp2-half",
        ]
    ),
)
def test_while_accumulating_under_no_sync(name):
    assert sweep.sweep(name, sweep.sample(8, seed=name), accumulates=True)


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", WRAPPERS)
def test_three_ranks(name):
    assert sweep.sweep(name, sweep.sample(5, seed=3))


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["ddp", "fsdp1-hybrid", "fsdp2-hybrid"])
def test_four_ranks(name):
    assert sweep.sweep(name, sweep.sample(5, seed=4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_ranks_with_different_rows_and_counted_labels(name):
    rows, counted = [(9, [1, 0, 0, 0, 2, 1, 1, 3, 1]), (2, [0, 5])][dist.get_rank()]
    batch, results = (batch_for(0, rows), torch.tensor(counted)), []
    for is_guarded in (False, True):
        model, net, _ = build(name)

        def loss(batch, model=model):
            return (model(batch[0])[:, 0].square() * batch[1]).sum() / batch[1].sum()

        if is_guarded:
            step = autobatch.train_step(model, weight=lambda micro_batch: micro_batch[1].sum())(loss)
            with on_rank(0, net.units[1], phase="backward", above=2) as fault:
                value = step(batch)
            assert any(everyones(fault.fired))
        else:
            (value := loss(batch)).backward()
        results.append([value.detach(), *gradients(model)])
    assert_within_rounding(results[1], results[0])


@pytest.mark.ranks(2)
def test_a_parameter_used_only_before_the_failure_is_still_reduced():
    class Branches(nn.ModuleList):
        def forward(self, x, branch):
            return self[branch](x).square().mean()

    results = []
    for fails in (False, True):
        torch.manual_seed(0)
        model = DistributedDataParallel(Branches([nn.Linear(10, 1), nn.Linear(10, 1)]), find_unused_parameters=True)
        step = autobatch.train_step(model)(lambda batch, branch, model=model: model(batch, branch))
        with no_sync(model):
            step(batch_for(0), 0)
        with on_rank(1 if fails else -1, model.module[1]):
            step(batch_for(1), 1)
        assert step.stats.recoveries == fails
        results.append(gradients(model))
    assert_within_rounding(*results)


@pytest.mark.ranks(2)
def test_the_users_own_collectives_and_a_stateful_hook():
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model = DistributedDataParallel(net := Net())
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer, group = torch.optim.SGD(model.parameters(), 0.01), dist.new_group()

    @autobatch.train_step(model, optimizer)
    def step(batch):
        loss, total = model(batch).square().mean(), torch.ones(2)
        dist.all_reduce(total, group=group)
        dist.broadcast(total, 1, group=group)
        dist.gather(total, [total.clone(), total.clone()] if dist.get_rank() else None, dst=1)
        dist.barrier()
        return loss, {"ranks": float(total[0])}

    with on_rank(1, net.head, after=4):
        assert [step(batch_for(index))[1] for index in range(9)] == [{"ranks": 2}] * 9
    assert step.stats.recoveries == 1
    assert state.error_dict
    assert_identical(*everyones(weights(model)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["SUM", "AVG", "MAX"])
def test_a_placeholder_is_told_the_reduction(name):
    described, reduction = [], getattr(dist.ReduceOp, name)
    with intercepted(lambda call: described.append(describe(call)) or call.result()):
        dist.all_reduce(torch.ones(2), reduction)
        dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2), reduction)
    assert [each["reduction"] for each in described] == [int(reduction)] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_infer_step_keeps_the_ranks_in_step(name):
    model, net, _ = build(name)
    batch = batch_for(0, rows=[9, 2][dist.get_rank()])
    step = autobatch.infer_step(model)(lambda batch: model(batch))
    with on_rank(0, net.units[2], above=2):
        joined = step(batch)
    assert bool(step.stats.recoveries) == (name != "ddp" or dist.get_rank() == 0)  # DDP's ranks need not wait
    with torch.no_grad():
        torch.testing.assert_close(joined, model(batch))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_custom_step_never_updates_from_a_placeholders_zeros(name):
    results = []
    for is_guarded in (False, True):
        model, net, optimizer = build(name)

        def update(batch, model=model, optimizer=optimizer):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        if is_guarded:
            with on_rank(1, net, phase="backward", above=3) as fault:  # in a submodule, chunks would avoid it
                autobatch.custom_step(model, optimizer)(update)(batch_for(0))
            assert any(everyones(fault.fired))
        else:
            for micro_batch in batch_for(0).split(3):
                update(micro_batch)
        results.append(weights(model))
    assert_identical(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_batch_that_one_rank_skips_is_skipped_by_all(name):
    model, net, optimizer = build(name)
    step, before = autobatch.train_step(model, optimizer, on_unfit="skip")(sweep.loss_of(model)), weights(model)
    with on_rank(1, net.head, above=0):
        assert step(batch_for(0)) is None
    assert_identical(weights(model), before)
    assert step(batch_for(0)).isfinite()
    assert step.stats.skipped == 1


@pytest.mark.ranks(2)
def test_memory_limit_on_one_cpu_rank_alone():
    results = []
    for limit in (None, "80MiB" if dist.get_rank() else "1TiB"):
        model, _, optimizer = build("ddp", width=256)
        step = autobatch.train_step(model, optimizer, memory_limit=limit)(sweep.loss_of(model))
        for rows in (8000, 8000, 8000 + dist.get_rank()):
            step(batch_for(0, rows, width=256))
        assert (step.stats.split_steps, step.stats.recoveries) == (3 if limit else 0, 0)
        results.append(weights(model))
    assert_within_rounding(*results)


@pytest.mark.ranks(2)
def test_a_healthy_step_agrees_twice_and_ddp_reduces_only_the_last_micro_batch():
    model, net, optimizer = build("ddp")
    step = autobatch.train_step(model, optimizer)(sweep.loss_of(model))
    reductions = []

    def counting_hook(state, bucket):
        reductions.append(bucket.is_last())
        return default_hooks.allreduce_hook(state, bucket)

    model.register_comm_hook(None, counting_hook)
    with on_rank(0, net.stem, above=2):
        step(batch_for(0))
    reductions.clear()
    with (
        mock.patch.object(SideGroup, "all_reduce_max", autospec=True, side_effect=SideGroup.all_reduce_max) as calls,
        mock.patch("autobatch.distributed.abort.CollectiveLog.request_abort", side_effect=AssertionError),
    ):
        step(batch_for(1))
    counts = step.micro_batch_size, calls.call_count, sum(reductions)
    assert counts == (2, 2, 1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("fault", ["user", "nothing fits", "update", "bad batch"])
@no_rank_times_out()
def test_an_error_on_one_rank_is_an_error_on_all_which_can_then_go_on(name, fault):
    model, net, optimizer = build(name)
    weight = (lambda batch: -1 if batch.isnan().any() else len(batch)) if fault == "bad batch" else None
    step = autobatch.train_step(model, optimizer, weight=weight)(sweep.loss_of(model))
    own_error, cause, plant = {
        "user": (
            KeyError,
            "KeyError: 'typo'",
            lambda: net.units[1].register_forward_hook(mock.Mock(side_effect=KeyError("typo"))),
        ),
        "nothing fits": (
            autobatch.NothingFitsError,
            "NothingFitsError: Not even",
            lambda: inject_oom(net.head, above=0),
        ),
        "update": (
            autobatch.UpdateInterruptedError,
            "UpdateInterruptedError",
            lambda: optimizer.register_step_pre_hook(mock.Mock(side_effect=oom())),
        ),
        "bad batch": (autobatch.InvalidArgumentError, "InvalidArgumentError: weight", mock.MagicMock),
    }[fault]
    if dist.get_rank() == 1:
        with plant(), pytest.raises(own_error):
            step(batch_for(0) * torch.nan if fault == "bad batch" else batch_for(0))
    else:
        with pytest.raises(autobatch.RankFailedError, match=f"Rank 1 raised .*{cause}"):
            [step(batch_for(index)) for index in range(2)]
    dist.barrier()
    assert step(batch_for(0)).isfinite()


@pytest.mark.ranks(2)
def test_the_same_error_on_every_rank_passes_through():
    model, _, optimizer = build("fsdp2")

    @autobatch.train_step(model, optimizer)
    def step(batch):
        model(batch)
        if dist.get_rank():  # not before the other rank has failed
            wait_until(lambda: current_coordinator()._log.is_aborted)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        step(batch_for(0))


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.spoils_workers
@pytest.mark.parametrize(("name", "dying_rank"), [("fsdp2", 1), ("ddp", 0)])
def test_a_dead_process_is_named(name, dying_rank):
    model, net, optimizer = build(name)
    step = autobatch.train_step(model, optimizer)(sweep.loss_of(model))
    step(batch_for(0))
    if dist.get_rank() == dying_rank:
        net.units[1].register_forward_hook(lambda *_: os._exit(EXIT_ON_PURPOSE))
    with pytest.raises(autobatch.RankFailedError, match=f"Rank {dying_rank}.* died"):
        step(batch_for(1))
    dist.destroy_process_group()  # as a process that exits would, which frees a peer that waits for this one


@pytest.mark.ranks(2)
def test_pipeline_parallelism_is_refused_by_name():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    stage = DistributedDataParallel(nn.Linear(10, 4), process_group=alone)
    with pytest.raises(autobatch.UnsupportedError, match="pipeline parallelism"):
        autobatch.train_step(stage)(sweep.loss_of(stage))(batch_for(0))
    with pytest.raises(autobatch.UnsupportedError, match="pipeline parallelism"):
        autobatch.find_batch_size(stage, [batch_for(0)])
    model, _, _ = build("ddp")
    with pytest.raises(autobatch.UnsupportedError, match="pipeline"):
        autobatch.train_step(model)(lambda batch: dist.send(batch, 1 - dist.get_rank()))(batch_for(0))


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp1-offload", "fsdp2"])
def test_one_gpu_rank_runs_out(name):
    results = []
    for limit in (None, "400MiB" if dist.get_rank() else None):
        model, _, optimizer = build(name, "cuda", width=256)
        step = autobatch.train_step(model, optimizer, memory_limit=limit)(sweep.loss_of(model))
        for index in range(3):
            step(batch_for(index, 60_000, width=256).cuda())
        results.append(weights(model))
        recoveries = step.stats.recoveries
        del model, optimizer, step
        card.fresh()
    assert recoveries
    assert len(set(everyones(recoveries))) == 1
    if not card.IS_DRY:
        assert_within_rounding(*results)
