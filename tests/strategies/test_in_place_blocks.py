"""A block that changes its input in place is left out, and the others are still checkpointed."""

import copy
import gc

import pytest
import torch
from torch import nn

import autobatch
from autobatch.memory.cpu import CpuMemory
from autobatch.testing import memory_limit
from tests.checks import assert_identical, gradients


class Residual(nn.Module):
    scale = 1

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 16))

    def forward(self, x):
        return x + self.layers(x) * torch.tensor(Residual.scale)


def network():
    torch.manual_seed(0)
    heads = [nn.Sequential(nn.Dropout(inplace=True), nn.Linear(16, 16)) for _ in range(2)]
    return nn.Sequential(*(Residual() for _ in range(12)), *heads)


def loss_of(model):
    return lambda batch: model(batch).square().mean()


def test_the_gradient_and_the_statistics_are_those_of_plain_steps():
    model, batch = network(), torch.randn(1024, 16)
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    for _ in range(2):
        loss_of(plain)(batch).backward()
    step = autobatch.train_step(model, exact=True)(loss_of(model))
    torch.manual_seed(1)
    with memory_limit("12MiB"):
        for _ in range(2):
            step(batch)
    assert step.stats.recoveries
    assert step.strategy == "checkpoint"
    assert_identical(gradients(model), gradients(plain))
    assert_identical(list(model.buffers()), list(plain.buffers()))


@pytest.mark.parametrize(("later_scale", "strategy"), [(1, "checkpoint"), (2, "inexact")])
def test_a_forecast_goes_on_to_a_strategy_that_suits_the_step(later_scale, strategy, monkeypatch):
    monkeypatch.setattr(Residual, "scale", 1)
    model, batch = network(), torch.randn(1024, 16)

    def loss(batch):
        Residual.scale = 1
        value = loss_of(model)(batch)
        Residual.scale = later_scale
        return value

    gc.collect()
    in_use = CpuMemory().in_use_bytes()
    step = autobatch.train_step(model, memory_limit=in_use + 12 * 2**20)(loss)
    step(batch)
    assert (step.strategy, step.stats.recoveries) == (strategy, 0)
