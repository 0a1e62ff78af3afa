"""Models of thousands of modules, as with adapters on every layer or a mixture of experts."""

import gc
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from tests.checks import assert_identical, state_of
from tests.guard.test_failures import FRAGMENTED


class Expert(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.scaling, self.adapters = {"default": 1.0}, ["default"]
        self.router = SimpleNamespace(load=SimpleNamespace(total=0.0))

    def forward(self, x):
        self.router.load.total += 1.0
        return super().forward(x)


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = nn.ModuleList(Expert() for _ in range(count))

    def forward(self, x):
        return self.experts[-1](x)


@pytest.fixture
def crowded(monkeypatch):
    """A model with more modules than objects are followed, a module far from the step, and the step."""
    for module in ("reachable", "objects"):
        monkeypatch.setattr(f"autobatch.state.{module}._MOST_OBJECTS", 100)
    torch.manual_seed(0)
    model, far = Experts(300), SimpleNamespace(inner=SimpleNamespace(norm=nn.BatchNorm1d(4)))
    return model, far.inner.norm, lambda x: model(far.inner.norm(x)).square().mean()


def test_a_search_puts_back_what_lies_beyond_them(crowded):
    model, norm, loss = crowded
    loader, before = DataLoader(torch.randn(8, 4)), state_of(norm)
    assert autobatch.find_batch_size(model, loader, step=loss) == 8
    assert model.experts[-1].router.load.total == 0
    assert_identical(state_of(norm), before)


def test_a_retry_puts_back_what_lies_beyond_them(crowded):
    model, norm, loss = crowded
    step = autobatch.train_step(model, exact=True)(loss)
    errors = [torch.OutOfMemoryError(FRAGMENTED)]  # after which the batch is tried whole again

    def fail(_):
        if errors:
            raise errors.pop()

    norm.weight.register_hook(fail)
    step(torch.randn(8, 4))
    assert (step.stats.recoveries, step.strategy) == (1, "whole")
    assert (model.experts[-1].router.load.total, norm.num_batches_tracked) == (1, 1)


def test_a_healthy_step_makes_no_object_for_each_module():
    """Those would outlive the young generations, and set off full garbage collections."""

    def objects_made(count):
        model, counts = nn.ModuleList([nn.Linear(4, 4), *(nn.Sequential(nn.Tanh()) for _ in range(count))]), []
        for module in model:
            module.scaling = {"default": [1.0]}

        @autobatch.train_step(model)
        def step(x):
            counts.append(len(gc.get_objects()))
            return model[0](x).sum()

        for _ in range(3):
            gc.collect()
            before = len(gc.get_objects())
            step(torch.randn(2, 4))
        return counts[-1] - before

    assert objects_made(1000) - objects_made(10) < 50
