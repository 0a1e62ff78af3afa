"""Long sums of half-precision gradients, in which later terms would be rounded away."""

import copy

import pytest
import torch
from torch import nn

import autobatch
from autobatch.memory import host
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, logged

ROWS = 640


def network(dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    return model.to(dtype), (torch.rand(ROWS, 4) + 1).to(dtype)


def mean(model, batch):
    return model(batch).float().square().mean()


def masked_mean(model, batch):
    """Ever more of the rows count, so the estimate of the denominator keeps changing."""
    counts = batch[:, 0].float() ** 8
    return (model(batch).float().square().sum(1) * counts).sum() / counts.sum()


def assert_close_to_float32(model, loss, batch, calls=1):
    exact = copy.deepcopy(model).float()
    exact.zero_grad()
    (calls * loss(exact, batch.float())).backward()
    assert_within_rounding([each.float() for each in gradients(model)], gradients(exact), 0.02)


@pytest.mark.parametrize("loss", [mean, masked_mean])
@pytest.mark.parametrize("has_earlier_gradients", [False, True])
def test_hundreds_of_micro_batches_give_the_whole_batchs_gradient(loss, has_earlier_gradients):
    model, batch = network()
    batch = batch[batch[:, 0].argsort()]
    if has_earlier_gradients:
        loss(model, batch).backward()
    step = autobatch.train_step(model, micro_batch_size=1)(lambda batch: loss(model, batch))
    with logged() as log:
        step(batch)
    assert (step.strategy, step.micro_batch_size, log) == ("accumulate", 1, [])
    assert_close_to_float32(model, loss, batch, calls=1 + has_earlier_gradients)


def test_an_error_late_in_the_sum_loses_nothing():
    model, batch = network()
    step = autobatch.train_step(model, micro_batch_size=2)(lambda batch: mean(model, batch))
    with inject_oom(model, phase="backward", after=200) as fault:
        step(batch)
    assert (fault.fired, step.micro_batch_size) == (1, 1)
    assert_close_to_float32(model, mean, batch)


def test_a_host_with_no_room_for_the_totals_is_warned_of(monkeypatch):
    model, batch = network()
    monkeypatch.setattr(host, "own_share_bytes", lambda: 100)
    with logged() as log:
        autobatch.train_step(model, micro_batch_size=4)(lambda batch: mean(model, batch))(batch)
    assert ["a sum of 160 terms in torch.bfloat16" in text for text in log] == [True]


@pytest.mark.parametrize(("dtype", "warnings"), [(torch.bfloat16, 1), (torch.float16, 0), (torch.float32, 0)])
def test_as_many_chunks_are_warned_of(dtype, warnings):
    model, batch = network(dtype)
    step = autobatch.train_step(model, micro_batch_size=4)(lambda batch: model(batch).float().std())
    with logged() as log:
        step(batch)
    assert (step.strategy, sum("a sum of 160 terms" in text for text in log)) == ("chunk", warnings)
