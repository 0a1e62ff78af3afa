"""The search on several ranks."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import autobatch
from tests.checks import assert_identical, gradients, no_rank_times_out, weights
from tests.distributed.test_guard import WRAPPERS, everyones, on_rank
from tests.distributed.test_reshard import train
from tests.distributed.wrapping import CONFIGURATIONS, batch_for, build, no_sync, offload_on_cpu, slow_but_for_plain
from tests.rigs import card, referee
from tests.workloads import MiB


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", slow_but_for_plain(CONFIGURATIONS))
@offload_on_cpu()
def test_it_leaves_no_trace(name):
    results = []
    for searches in (False, True):
        model, net, optimizer = build(name)
        with on_rank(1, net.units[1], phase="backward", above=11) as fault:
            train(model, optimizer, [0])
            if "static" not in name:
                with no_sync(model):
                    model(batch_for(7)).sum().backward()
            if searches:
                loader = DataLoader(batch_for(0, rows=14 + dist.get_rank()))
                assert autobatch.find_batch_size(model, loader, optimizer=optimizer, max_batch_size=12) == 11
                assert any(everyones(fault.fired))
            train(model, optimizer, [1, 2])
        results.append((weights(model), gradients(model)))
    assert_identical(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("is_told", [True, False])
def test_the_size_suits_the_tightest_rank(name, is_told):
    leaked = referee.live()  # FSDP1 never frees a model, and those of earlier tests are hidden by gc.freeze()
    model, _, optimizer = build(name, width=128)
    loader = DataLoader(batch_for(0, 20_000, width=128))
    gc.collect()
    capacity = referee.live() + (12 if dist.get_rank() else 40) * MiB
    with referee.capacity(capacity):
        report = autobatch.tune(model, loader, optimizer=optimizer, memory_limit=capacity if is_told else None)

        def train_at_that_size():
            for _ in range(3):
                model(loader.dataset[: report.batch_size].clone()).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        peak = referee.peak_of(train_at_that_size)
    assert len(set(everyones(report.batch_size))) == 1
    assert report.tightest_rank == 1
    assert peak >= 0.85 * capacity if dist.get_rank() else report.limited_by == "other_rank"
    assert report.peak_bytes == pytest.approx(peak - leaked, rel=0.05)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", slow_but_for_plain(CONFIGURATIONS))
@pytest.mark.parametrize("one_rank_keeps_outputs", [False, True])
@offload_on_cpu()
def test_the_first_step_together_is_small_only_if_it_can_be_on_every_rank(name, one_rank_keeps_outputs):
    model, net, optimizer = build(name)
    sizes_together = []

    def step(batch):
        output, ranks = model(batch), torch.ones(1)
        dist.all_reduce(ranks)
        if ranks > 1:
            sizes_together.append(len(batch))
        if one_rank_keeps_outputs and dist.get_rank():
            net.kept = output.detach().clone()
        return output.square().mean()

    assert autobatch.find_batch_size(model, DataLoader(batch_for(0, 100)), step=step, optimizer=optimizer) == 100
    compiles_together = name == "ddp-compiled" and not one_rank_keeps_outputs  # a step that compiles is run again
    assert everyones(sizes_together) == [[100 if one_rank_keeps_outputs else 2, 100] + [100] * compiles_together] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tightest", [None, 0, 1])
def test_where_the_forecasts_hold_one_full_trial_does_for_all(tightest):
    model, _, optimizer = build("ddp", width=128)
    loader = DataLoader(batch_for(0, 20_000, width=128))
    limit = autobatch.tune(model, loader, optimizer=optimizer, max_batch_size=1000).peak_bytes
    is_roomy = tightest not in (None, dist.get_rank())
    report = autobatch.tune(model, loader, optimizer=optimizer, memory_limit=limit * (1 + is_roomy), headroom=0)
    assert report.batch_size == pytest.approx(1000, rel=0.02)
    assert [trial.batch_size for trial in report.trials if not trial.is_probe] == everyones(report.batch_size)[:1]
    assert report.limited_by == ("other_rank" if is_roomy else "memory_limit")
    assert tightest in (None, report.tightest_rank)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("takes_more", [True, False])
def test_a_forecast_that_is_wrong_on_one_rank_costs_no_accuracy(name, takes_more):
    """Rank 1's rows take another amount above 400 of them, where no probe goes."""
    model, _, optimizer = build(name)

    def step(batch):
        kibibytes = dist.get_rank() * (16 if (len(batch) > 400) == takes_more else 8)
        torch.empty(len(batch), kibibytes * 1024, dtype=torch.uint8)
        return model(batch).square().mean()

    loader, options = DataLoader(batch_for(0, 20_000)), {"step": step, "optimizer": optimizer, "headroom": 0}
    limit = autobatch.tune(model, loader, max_batch_size=1000, **options).peak_bytes
    report = autobatch.tune(model, loader, memory_limit=limit if dist.get_rank() else None, **options)
    forecast = everyones(next(trial.batch_size for trial in report.trials if not trial.is_probe))[1]
    assert forecast > 1500 if takes_more else forecast < 700
    assert 980 <= report.batch_size <= 1000
    assert everyones((report.batch_size, report.tightest_rank)) == [(report.batch_size, 1)] * 2


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize("edge", [90, 55])
def test_a_size_that_fails_only_with_real_collectives_is_lowered(edge):
    model, _, _ = build("fsdp2")

    def step(batch):
        loss, ranks = model(batch).square().mean(), torch.ones(1)
        dist.all_reduce(ranks)
        if ranks > 1 and len(batch) > edge and dist.get_rank() == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    report = autobatch.tune(model, DataLoader(batch_for(0, 100)), step=step)
    assert 0.92 * edge <= report.batch_size <= edge
    assert everyones((report.batch_size, report.tightest_rank)) == [(report.batch_size, 2)] * 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
@no_rank_times_out()
def test_trouble_on_one_rank_ends_the_search_on_all(name):
    model, net, optimizer = build(name)
    before, loader = weights(model), DataLoader(batch_for(0, 20))
    with on_rank(1, net.head, above=0), pytest.raises(autobatch.NothingFitsError, match="on rank 1"):
        autobatch.find_batch_size(model, loader)
    error = autobatch.InvalidArgumentError if dist.get_rank() == 0 else autobatch.RankFailedError
    with pytest.raises(error, match="loader is empty"):
        autobatch.find_batch_size(model, loader if dist.get_rank() else [])
    hook = net.head.register_forward_hook(
        mock.Mock(side_effect=KeyError("typo")) if dist.get_rank() else lambda *_: None
    )
    with hook, pytest.raises(KeyError if dist.get_rank() else autobatch.RankFailedError, match="typo"):
        autobatch.find_batch_size(model, loader)
    assert_identical(weights(model), before)
    train(model, optimizer, [0])


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_gpu_ranks_with_different_limits(name):
    model, _, optimizer = build(name, "cuda", width=512)
    loader, limit = DataLoader(batch_for(0, 1, 512).expand(200_000, -1)), (512 if dist.get_rank() else 768) * MiB
    card.fresh()
    report = autobatch.tune(model, loader, optimizer=optimizer, memory_limit=limit)
    assert everyones((report.batch_size, report.tightest_rank)) == [(report.batch_size, 1)] * 2
    assert report.peak_bytes <= limit
    assert report.peak_bytes >= 0.85 * limit or dist.get_rank() == 0
