"""Steps that make no update in a search's few trials, although training will."""

import itertools
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.testing import inject_oom
from tests.checks import logged, reset_accelerate, weights
from tests.distributed.wrapping import batch_for, build, no_sync
from tests.rigs import referee
from tests.search.test_real_loops import limit_of


def heavy():
    model = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 1))
    return model, torch.optim.Adam(model.parameters())


def overflowing(model, optimizer, is_decorated=False):
    scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-8)

    def loss(batch):
        return model(batch).half().float().square().mean()

    def step(batch):
        scaler.scale(loss(batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return (autobatch.train_step(model, optimizer, scaler=scaler)(loss) if is_decorated else step), None


def overflowing_and_decorated(model, optimizer):
    return overflowing(model, optimizer, is_decorated=True)


def counting(model, optimizer):
    calls = [0]

    def step(batch):
        model(batch).square().mean().backward()
        calls[0] += 1
        if calls[0] % 40 == 0:
            optimizer.step()
            optimizer.zero_grad()

    return step, lambda: calls.__setitem__(0, 38)


@pytest.mark.referee
@pytest.mark.parametrize("make", [overflowing, overflowing_and_decorated, counting])
def test_the_size_lasts_once_updates_begin(make):
    model, optimizer = heavy()
    (step, make_update_due), rows = make(model, optimizer), torch.randn(3000, 16)
    limit = limit_of(10)
    report = autobatch.tune(model, DataLoader(rows), step=step, optimizer=optimizer, memory_limit=limit, headroom=0.02)

    def train():
        if make_update_due:
            make_update_due()
        for _ in range(7):
            step(rows[: report.batch_size].clone())

    assert not optimizer.state
    assert 0.95 * limit < referee.peak_of(train) <= limit
    assert optimizer.state


def test_an_update_that_is_left_to_the_caller_is_named():
    model, optimizer = heavy()
    with logged() as log:
        autobatch.tune(model, [torch.ones(8, 16)], step=lambda x: model(x).mean().backward(), optimizer=optimizer)
    assert any("no update in any trial" in each for each in log)


@pytest.mark.parametrize("period", [1, 1000])
def test_so_is_a_second_optimizer_that_steps_only_now_and_then(period):
    (critic, critics), (generator, generators), calls = heavy(), heavy(), itertools.count(1)

    def step(batch):
        for model, optimizer in [(critic, critics)] + [(generator, generators)] * (next(calls) % period == 0):
            model(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    notes = autobatch.tune(nn.ModuleList([critic, generator]), [torch.ones(8, 16)], step=step).notes
    assert any("no update in any trial" in each for each in notes) == (period > 1)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_a_step_that_is_run_twice_may_pop_from_its_batch(runs_backward):
    model, optimizer = heavy()

    def step(batch):
        loss = model(batch.pop("inputs")).mean()
        return loss.backward(inputs=optimizer.param_groups[0]["params"]) if runs_backward else loss

    assert autobatch.find_batch_size(model, [{"inputs": torch.ones(8, 16)}], step=step, accumulation_steps=2) == 8


def test_a_scaler_is_put_back():
    model, optimizer = heavy()
    scaler = torch.amp.GradScaler("cpu", 512.0)
    step = autobatch.train_step(model, optimizer, scaler=scaler)(lambda batch: model(batch).mean())
    for _ in range(2):  # before and after it has made its tensors
        before = scaler.state_dict()
        autobatch.find_batch_size(model, [torch.ones(8, 16)], step=step)
        assert scaler.state_dict() == before
        step(torch.ones(8, 16))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("updates", [False, True])
def test_under_fsdp_a_missing_update_is_named(updates):
    model, _, optimizer = build("fsdp1")

    def step(batch):
        with no_sync(model):
            model(batch).mean().backward()
        if updates:
            model(batch).mean().backward()
            optimizer.step()

    with logged() as log:
        report = autobatch.tune(model, [batch_for(0)], step=step)
    assert any("no update in any trial" in each for each in log) != updates
    assert any("no update in any trial" in each for each in report.notes) != updates


def trained_inside_accumulate(disturb):
    accelerate = pytest.importorskip("accelerate")
    reset_accelerate()
    torch.manual_seed(0)
    accelerator, (net, optimizer) = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=7), heavy()
    model, optimizer = accelerator.prepare(net, optimizer)

    def step(batch):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    try:
        disturb(model, optimizer, step, torch.randn(9, 4, 16))
    finally:
        reset_accelerate()
    return weights(model)


def undisturbed(model, optimizer, step, batches):
    for batch in batches:
        step(batch)


def after_a_search(model, optimizer, step, batches):
    assert autobatch.tune(model, [batches[0]], step=step).breakdown.optimizer_bytes
    undisturbed(model, optimizer, step, batches)


def with_a_retry(model, optimizer, step, batches):
    with inject_oom(model[2], phase="backward", after=2) as fault:
        undisturbed(model, optimizer, autobatch.custom_step(model, optimizer)(step), batches)
    assert fault.fired


@pytest.mark.parametrize("disturb", [after_a_search, with_a_retry])
@mock.patch.dict(os.environ)
def test_accelerates_count_of_batches_is_put_back(disturb):
    torch.testing.assert_close(trained_inside_accumulate(disturb), trained_inside_accumulate(undisturbed))
