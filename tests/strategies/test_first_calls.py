"""A call that sets something up from its rows, or differs from the next, must see the whole batch."""

import logging
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, logged, weights

LOSSES = {"accumulate": lambda y: y.square().mean(), "chunk": torch.std}


class Layer(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.linear, self.shift = work, nn.Linear(4, 4), nn.Parameter(torch.zeros(4))
        self.register_buffer("is_ready", torch.tensor(False))
        self.register_buffer("centre", torch.zeros(4))
        self.left, self.scale, self.table, self.held = 1, None, None, SimpleNamespace(value=None, gain=0.0)

    def forward(self, x):
        return self.work(self, self.linear(x)) + self.shift


def act_norm(layer, x):
    if not layer.is_ready.item():
        layer.shift.data.copy_(-x.mean(0))
        layer.is_ready.fill_(True)
    return x


def assigned_data(layer, x):
    if layer.left:
        layer.centre.data, layer.left = x.detach().mean(0), 0
    return x - layer.centre


def centre_for_later(layer, x):
    if not layer.is_ready:
        layer.centre.copy_(x.detach().mean(0))
        layer.is_ready.fill_(True)
    return x


def scale_as_a_float(layer, x):
    layer.scale = layer.scale or x.detach().abs().max().item()
    return x / layer.scale


def centre_in_an_object(layer, x):
    if layer.held.value is None:
        layer.held.value = x.detach().mean(0)
    return x - layer.held.value


def scale_from_the_size(layer, x):
    layer.scale = layer.scale or x.numel() ** -0.5
    return x * layer.scale


def gradient_scale_from_the_size(layer, x):
    layer.scale = layer.scale or x.numel() ** -0.5
    return (x - x * layer.scale).detach() + x * layer.scale


def last_step_of_a_warm_up(layer, x):
    factor, layer.left = 0.5 if layer.left else 1.0, 0
    return x * factor


SPECIAL = [act_norm, assigned_data, centre_for_later, scale_as_a_float, centre_in_an_object, last_step_of_a_warm_up]
SPECIAL += [scale_from_the_size, gradient_scale_from_the_size]


def cached_attribute(layer, x):
    if layer.table is None:
        layer.table = torch.arange(4.0)
    return x * layer.table


def cached_in_a_buffer(layer, x):
    if not layer.is_ready:
        layer.centre.copy_(torch.arange(4.0))
        layer.is_ready.fill_(True)
    return x * layer.centre


def cached_in_an_object(layer, x):
    if layer.held.value is None:
        layer.held.value = torch.arange(4.0)
    return x * layer.held.value


def run(work, loss, *, is_guarded, first_call=0):
    """The weights and buffers after three steps, and the strategy of each."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), Layer(work))
    optimizer, strategies = torch.optim.SGD(model.parameters(), 0.1), []
    step = autobatch.train_step(model, optimizer, exact=True)(lambda x: LOSSES[loss](model(x)))
    with inject_oom(model[0][0] if is_guarded else nn.Identity(), above=4) as fault:
        for index, batch in enumerate(torch.randn(3, 16, 4)):
            model[1].left = int(index == first_call)
            if is_guarded:
                step(batch)
                strategies.append(step.strategy)
            else:
                LOSSES[loss](model(batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert bool(fault.fired) == is_guarded
    return [*weights(model), model[1].centre], strategies


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("work", SPECIAL)
def test_such_a_call_sees_the_whole_batch_and_later_ones_are_split_as_usual(work, loss):
    actual, strategies = run(work, loss, is_guarded=True)
    assert_within_rounding(actual, run(work, loss, is_guarded=False)[0])
    assert strategies[0] == "chunk"
    assert strategies[1] == strategies[2] == loss


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("work", [assigned_data, last_step_of_a_warm_up])
def test_so_does_one_that_comes_after_the_analysis(work, loss):
    actual, expected = (run(work, loss, is_guarded=each, first_call=1)[0] for each in (True, False))
    assert_within_rounding(actual, expected)


@pytest.mark.parametrize("work", [cached_attribute, cached_in_a_buffer, cached_in_an_object])
def test_a_module_that_fills_a_cache_is_chunked(work):
    torch.manual_seed(0)
    model = nn.Sequential(Layer(work))
    step = autobatch.train_step(model, exact=True)(lambda x: model(x).std())
    with inject_oom(model[0].linear, above=4) as fault:
        step(torch.randn(16, 4))
    assert (bool(fault.fired), step.strategy) == (True, "chunk")


def test_filling_a_modules_cache_costs_no_accumulation():
    assert run(cached_attribute, "accumulate", is_guarded=True)[1] == ["accumulate"] * 3


def test_where_that_call_cannot_run_whole_only_it_is_inexact():
    model = nn.Sequential(Layer(act_norm))
    step = autobatch.train_step(model)(lambda x: model(x).square().mean())
    with inject_oom(model[0].linear, above=4), logged(logging.WARNING) as log:
        strategies = [(step(batch), step.strategy)[1] for batch in torch.randn(3, 16, 4)]
    assert strategies == ["inexact", "accumulate", "accumulate"]
    assert any("Inexact step 1" in line for line in log)


def test_a_step_whose_every_call_is_a_first_one_is_analysed_ever_more_rarely():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), Layer(last_step_of_a_warm_up))
    step = autobatch.train_step(model, exact=True)(lambda x: model(x).square().mean())
    with inject_oom(model[0][0], above=4), logged(logging.INFO) as log:
        for batch in torch.randn(20, 16, 4):
            model[1].left = 1
            step(batch)
    assert sum("not known to be exact" in line for line in log) == 5  # at batches 0, 1, 3, 6 and 11
