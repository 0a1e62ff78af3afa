"""Hooks that keep their state in attributes of a weight, as those for per-sample gradients do."""

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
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
