"""Backward code that works on a weight's `.grad` itself, or hangs on the weight's node of the graph."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients


class WritesGradient(torch.autograd.Function):
    """Hands the weight's gradient to `write` and not to autograd, as fused kernels do."""

    @staticmethod
    def forward(context, x, weight, write):
        context.x, context.weight, context.write = x, weight, write
        return x * weight

    @staticmethod
    def backward(context, gradient):
        context.write(context.weight, (gradient * context.x).sum(0))
        return gradient * context.weight, None, None


def assign(weight, gradient):
    weight.grad = gradient


def add(weight, gradient):
    weight.grad = gradient if weight.grad is None else weight.grad + gradient


def function_that(write):
    return lambda model: lambda x: WritesGradient.apply(model(x), model.scale, write)


def on_node(method, hook):
    def prepare(model):
        node = get_gradient_edge(model[1].weight).node
        getattr(node, method)(lambda *given: hook(model[1].weight, *given))
        return lambda x, kept=node: model(x)

    return prepare


def normalise(weight, *_):
    weight.grad /= weight.grad.norm()


def halving_what_is_there(model):
    def hook(_):
        if model[0][0].weight.grad is not None:
            model[0][0].weight.grad /= 2

    model[1].weight.register_hook(hook)
    return model


CASES = {
    "a function that assigns": (function_that(assign), "chunk"),
    "a function that adds": (function_that(add), "accumulate"),
    "a hook that scales another weight's gradient": (halving_what_is_there, "chunk"),
    "a node's hook that takes the sign": (on_node("register_prehook", lambda _, given: (given[0].sign(),)), "chunk"),
    "a node's hook that doubles": (on_node("register_prehook", lambda _, given: (2 * given[0],)), "accumulate"),
    "a node's hook that normalises afterwards": (on_node("register_hook", normalise), "chunk"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_the_whole_batchs(name):
    prepare, strategy = CASES[name]
    model, x = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 4)), torch.randn(16, 4)
    model.scale = nn.Parameter(torch.rand(4))
    prepare(plain := copy.deepcopy(model))(x).square().mean().backward()
    forward = prepare(model)
    step = autobatch.train_step(model, exact=True)(lambda x: forward(x).square().mean())
    with inject_oom(model[0][0], above=4) as fault:
        step(x)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    assert step.strategy == strategy
