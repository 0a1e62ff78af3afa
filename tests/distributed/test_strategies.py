"""The strategies on several ranks, of which one alone is short of memory."""

from datetime import timedelta
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

import autobatch
from autobatch.guard import analyses, kept_analysis
from tests.checks import assert_within_rounding, gradients, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import WRAPPERS, batch_for, build, slow_but_for_plain
from tests.rigs import referee

VARIANTS = slow_but_for_plain([*WRAPPERS, "ddp-static", "ddp-bucket-view", "fsdp1-orig", "fsdp2-checkpoint"])


def masked(model, batch):
    mask = batch[:, 0] > 0.3 * dist.get_rank()
    return (model(batch)[:, 0].square() * mask).sum() / mask.sum()


def compared(model, batch):
    scores = model(batch)[:, 0]
    return F.cross_entropy(scores[:, None] * scores, torch.arange(len(scores)))


def gathered(model, batch):
    scores = model(batch)
    total = scores.detach().square().sum()
    dist.all_reduce(total)
    return scores.square().sum() / total


def additive_on_one_rank(model, batch):
    return compared(model, batch) if dist.get_rank() else masked(model, batch)


def trained(name, loss, limit_first_rank=None):
    model, net, optimizer = build(name)
    step = autobatch.train_step(model, optimizer, exact=True)(lambda batch: loss(model, batch))
    for index in range(3):
        batch = batch_for(index, 12 - dist.get_rank())
        if limit_first_rank is None:
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            with limit_first_rank(net):
                step(batch)
    return weights(model), step


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("loss", "strategy"), [("masked", "accumulate"), ("compared", "chunk")])
def test_the_update_is_the_undisturbed_one(name, loss, strategy):
    actual, step = trained(name, globals()[loss], lambda net: on_rank(0, net.units[1].up, above=4))
    assert everyones((step.strategy, step.stats.recoveries > 0)) == [(strategy, True)] * 2
    assert_within_rounding(actual, trained(name, globals()[loss])[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_rank_may_analyse_again_while_the_other_does_not(name):
    with (
        mock.patch.object(kept_analysis, "_FIRST_LIFETIME", 128 if dist.get_rank() else 1),
        mock.patch.object(analyses, "analyse", side_effect=analyses.analyse) as analyse,
    ):
        actual, step = trained(name, masked, lambda net: on_rank(0, net.units[1].up, above=4))
    assert everyones((step.strategy, analyse.call_count)) == [("accumulate", 2), ("accumulate", 1)]
    assert_within_rounding(actual, trained(name, masked)[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("loss", ["gathered", "additive_on_one_rank"])
def test_ranks_accumulate_only_if_all_may(name, loss):
    actual, step = trained(name, globals()[loss], lambda net: on_rank(0, net.units[1].up, above=4))
    assert everyones(step.strategy) == ["chunk"] * 2
    assert_within_rounding(actual, trained(name, globals()[loss])[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_batch_that_cannot_be_split_is_checkpointed_on_all(name):
    results = []
    for is_short in (False, True):
        model, _, optimizer = build(name, width=32)
        batch = SimpleNamespace(x=batch_for(0, 4096, 32))
        step, held = (
            autobatch.train_step(model, optimizer)(lambda batch, model=model: model(batch.x).square().mean()),
            referee.live(),
        )
        if not is_short:
            wanted = referee.peak_of(lambda: step(batch)) - held  # noqa: B023
        else:
            with referee.capacity(held + int(wanted * (0.92 if dist.get_rank() else 10))):
                step(batch)
        results.append(weights(model))
    assert everyones(step.strategy) == ["checkpoint"] * 2
    assert_within_rounding(*results)


def frozen_for_a_while(model, batch):
    unit = next(module for name, module in model.named_modules() if name.endswith("units.0"))
    before = [each.requires_grad for each in unit.parameters()]
    with torch.no_grad():
        unit.requires_grad_(False)
        teacher = model(batch.flip(1))
        for parameter, flag in zip(unit.parameters(), before, strict=True):
            parameter.requires_grad_(flag)
    return (model(batch) - teacher).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_weights_that_were_frozen_at_the_error_train_again(name):
    actual, step = trained(name, frozen_for_a_while, lambda net: on_rank(0, net.units[1].up, above=4))
    assert everyones((step.strategy, step.stats.recoveries > 0)) == [("accumulate", True)] * 2
    assert_within_rounding(actual, trained(name, frozen_for_a_while)[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_ranks_analyse_at_the_same_time(name):
    store, rank, met = dist.distributed_c10d._get_default_store(), dist.get_rank(), []

    def meeting(model, batch):
        if len(batch) == 2 and not met:  # the analysis's first run
            store.set(f"analysing/{name}/{rank}", "")
            store.wait([f"analysing/{name}/{1 - rank}"], timedelta(seconds=10))
            met.append(True)
        return masked(model, batch)

    actual, step = trained(name, meeting, lambda net: on_rank(0, net.units[1].up, above=4))
    assert everyones(step.strategy) == ["accumulate"] * 2
    assert store.check([f"analysing/{name}/{each}" for each in range(2)])
    assert_within_rounding(actual, trained(name, masked)[0])


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [*WRAPPERS, "ddp-static", "ddp-bucket-view", "fsdp1-orig", "fsdp1-no-shard"])
def test_hundreds_of_micro_batches_add_up_in_bfloat16(name):
    def gradient(micro_batch_size):
        torch.set_default_dtype(torch.bfloat16)
        try:
            model, _, _ = build(name)
        finally:
            torch.set_default_dtype(torch.float32)
        step = autobatch.train_step(model, micro_batch_size=micro_batch_size)(lambda x: model(x).float().mean())
        step((batch_for(0, 400 - dist.get_rank()) / 10 + 1).bfloat16())
        assert step.strategy == ("accumulate" if micro_batch_size else "whole")
        return [each.float() for each in gradients(model) if each is not None]

    assert_within_rounding(gradient(1), gradient(None), 0.04)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("rows", [(16, 16), (16, 3), (16, 1)])
def test_ranks_agree_on_how_to_run_python_on_the_models_outputs(name, rows):
    model, net, _ = build(name)
    step = autobatch.infer_step(model, exact=True)(lambda batch: [2 * x for x in model(batch)[:, 0].tolist()])
    for call in range(3):
        batch = batch_for(call, rows=rows[dist.get_rank()])
        with on_rank(0, net.units[2].up, above=4) as fault:
            output = step(batch)
        assert call or any(everyones(fault.fired))
        with torch.no_grad():
            torch.testing.assert_close(torch.tensor(output), 2 * model(batch)[:, 0])


@pytest.mark.ranks(2)
def test_a_rank_that_cannot_follow_another_does_not_say_that_it_is_short_of_memory_itself():
    model, net, optimizer = build("ddp")
    if dist.get_rank():
        calls = count(1)
        net.units[1].down.register_forward_hook(lambda _, __, output: output * next(calls))
    step = autobatch.train_step(model, optimizer, exact=True)(lambda batch: model(batch.x).std())
    error = autobatch.NothingFitsError if dist.get_rank() else autobatch.RankFailedError
    with on_rank(0, net.head), pytest.raises(error, match=r"(?s)on another rank.*gives another output") as raised:
        step(SimpleNamespace(x=batch_for(0)))
    assert "memory_limit" not in str(raised.value)


@pytest.mark.ranks(2)
def test_an_error_that_is_kept_leaves_no_checkpoint_open():
    """A notebook keeps the last error. This is among the tests of ranks because those also run on older torches."""
    (model, net, _), (plain, _, _) = build("ddp"), build("ddp")
    with (
        autobatch.checkpoint_activations(model),
        net.units[1].down.register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt)),
        pytest.raises(KeyboardInterrupt) as kept,
    ):
        net(batch_for(0))
    for each in (model, plain):
        each(batch_for(0)).square().mean().backward()
    assert kept.value.__traceback__
    assert_within_rounding(gradients(model), gradients(plain))
