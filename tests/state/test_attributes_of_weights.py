"""Hooks that keep their state in attributes of a weight, as those for per-sample gradients do."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients
from tests.distributed.wrapping import Unit


def network():
    """Its first layer's gradient is scaled by the number of forward passes so far."""

    def count(layer, *_):
        layer.weight.passes = getattr(layer.weight, "passes", 0) + 1

    torch.manual_seed(0)
    model = nn.Sequential(Unit(4), Unit(4))
    model[0].up.register_forward_hook(count)
    model[0].up.weight.register_hook(lambda gradient: gradient * model[0].up.weight.passes)
    return model


@pytest.mark.parametrize("fault", [{"phase": "forward"}, {"phase": "backward"}, {"above": 4}])
@pytest.mark.parametrize("searches", [False, True])
def test_they_move_once_for_each_batch(fault, searches):
    model, plain, batches = network(), network(), list(torch.randn(2, 8, 4))
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch).square().mean())
    if searches:
        autobatch.tune(model, batches, max_batch_size=8)
    with inject_oom(model[1].up, **fault) as injected:
        for batch in batches:
            step(batch)
            plain(batch).square().mean().backward()
    assert (bool(injected.fired), model[0].up.weight.passes) == (True, 2)
    assert_within_rounding(gradients(model), gradients(plain))


class IntoMainGrad(torch.autograd.Function):
    """Adds the weight's gradient to a buffer of its own, as Megatron's and Transformer Engine's layers do."""

    @staticmethod
    def forward(context, x, weight):
        context.x, context.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        context.weight.main_grad.addmm_(gradient.T, context.x)
        return gradient @ context.weight, None


def with_main_grad(layer):
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    layer.forward = lambda x: IntoMainGrad.apply(x, layer.weight)
    return lambda: layer.weight.main_grad


def with_a_total(layer):
    layer.weight.total = torch.zeros(())
    layer.register_forward_hook(lambda _, __, output: output * layer.weight.total.add_(1).clone())
    return lambda: layer.weight.total


def with_a_list(layer):
    layer.weight.seen = []
    layer.register_forward_hook(lambda _, __, output: layer.weight.seen.append(output.detach().sum()))
    return lambda: torch.stack(layer.weight.seen)


def with_an_object(layer):
    """bitsandbytes keeps a weight's scales so."""

    def hook(_, __, output):
        layer.weight.state.scale = layer.weight.state.scale * 0.5

    layer.weight.state = SimpleNamespace(scale=torch.ones(()))
    layer.register_forward_hook(hook)
    return lambda: layer.weight.state.scale


@pytest.mark.parametrize("fault", [{"phase": "backward"}, {"above": 4}], ids=["once", "always"])
@pytest.mark.parametrize("searches", [False, True])
@pytest.mark.parametrize("width", [4, 160])
@pytest.mark.parametrize("prepare", [with_main_grad, with_a_total, with_a_list, with_an_object])
def test_what_they_hold_is_put_back_too(prepare, width, searches, fault):
    plain = copy.deepcopy(model := nn.Sequential(Unit(width), Unit(width)))
    (state, plain_state), batches = (prepare(each[1].up) for each in (model, plain)), list(torch.randn(2, 8, width))
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch).square().mean())
    if searches:
        autobatch.tune(model, batches, max_batch_size=8)
    with inject_oom(model[0].up, **fault) as injected:
        for batch in batches:
            step(batch)
            plain(batch).square().mean().backward()
    assert injected.fired
    assert_within_rounding([state()], [plain_state()])
    assert_within_rounding(gradients(model), gradients(plain))


def test_an_object_goes_back_with_the_data_that_it_describes():
    """On a CPU, bitsandbytes repacks a weight at its first call in evaluation, and notes that in such an object."""

    def repack(layer, _):
        if not (layer.training or layer.weight.format.is_flipped):
            layer.weight.data, layer.weight.format.is_flipped = layer.weight.data.flip(0), True

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(8, 4)
    model[0].weight.format, flipped = SimpleNamespace(is_flipped=False), model[0].weight.detach().flip(0)
    model[0].register_forward_pre_hook(repack)
    step = autobatch.infer_step(model)(lambda x: model(x))
    for _ in range(5):  # the next call does not look for objects
        step(x)
    model.eval()
    with inject_oom(model[1]) as fault:
        step(x)
    assert fault.fired
    assert_identical([model[0].weight], [flipped])
