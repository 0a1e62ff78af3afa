"""A dataclass with a field that has no value until the step gives it one."""

from dataclasses import dataclass, field

import pytest
import torch
from torch.utils.data import DataLoader

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.guard.twins import batch_of, classify, mlp


def batch_class(**options):
    @dataclass(**options)
    class Batch:
        inputs: torch.Tensor
        labels: torch.Tensor
        scaled: torch.Tensor = field(init=False)

    return Batch


def loss_of(model, batch):
    if not hasattr(batch, "scaled"):
        batch.scaled = 2 * batch.inputs
    return classify(model, (batch.scaled, batch.labels))


@pytest.mark.parametrize("slots", [False, True])
def test_it_is_split(slots):
    model, kind = mlp(), batch_class(slots=slots)
    loss_of(model, kind(*batch_of(8))).backward()
    expected, step = gradients(model), autobatch.train_step(model)(lambda batch: loss_of(model, batch))
    model.zero_grad()
    with inject_oom(model[2], above=4) as fault:
        step(kind(*batch_of(8)))
    assert (fault.fired > 0, step.strategy) == (True, "accumulate")
    assert_within_rounding(gradients(model), expected)


def test_it_is_searched():
    model, kind = mlp(), batch_class()
    loader = DataLoader(range(16), collate_fn=lambda rows: kind(*batch_of(len(rows))))
    with inject_oom(model[2], above=4):
        assert autobatch.find_batch_size(model, loader, step=lambda batch: loss_of(model, batch), headroom=0) == 4
