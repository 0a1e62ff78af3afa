"""Optimizers that wrap another, and have an update of their own."""

import copy

import pytest
import torch

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, weights
from tests.guard.twins import batch_of, classify, mlp


class Lookahead(torch.optim.Optimizer):
    def __init__(self, model):
        self.optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        super().__init__(self.optimizer.param_groups, {})
        self.updates, self.slow = 0, weights(model)

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        self.updates += 1
        if self.updates % 3 == 0:
            for fast, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))


def test_gradients_are_unscaled_once_for_clipping():
    model, twin = (copy.deepcopy(each) for each in [mlp()] * 2)
    scaler, optimizer = torch.amp.GradScaler("cpu", 1024.0), Lookahead(twin)
    step = autobatch.train_step(model, Lookahead(model), scaler=scaler, clip_grad_norm=0.1)(
        lambda batch: classify(model, batch)
    )
    for seed in range(3):
        step(batch_of(8, seed))
        classify(twin, batch_of(8, seed)).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    assert_within_rounding(weights(model), weights(twin))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("updates_before", [1, 2])
def test_a_retry_neither_repeats_nor_loses_an_update(exact, updates_before):
    def step_for(model, optimizer):
        def step(batch):
            for _ in range(4):
                classify(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()

        return step

    model, twin = (copy.deepcopy(each) for each in [mlp()] * 2)
    optimizer = Lookahead(model)
    step = autobatch.custom_step(model, optimizer, exact=exact)(step_for(model, optimizer))
    with inject_oom(model, phase="backward", after=updates_before) as fault:
        step(batch_of(8))
    step_for(twin, Lookahead(twin))(batch_of(8))
    assert (fault.fired, optimizer.updates, step.stats.inexact_steps) == (1, 4, 1)
    assert_within_rounding(weights(model), weights(twin))
