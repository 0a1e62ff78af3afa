"""Every kind of step gets the whole batch's gradient and state, in 40% of the memory that it wants."""

import copy
import functools
import gc

import pytest
import torch

import autobatch
from tests.checks import assert_within_rounding, gradients, logged, seed_everything
from tests.rigs import referee
from tests.strategies.kinds import KINDS, batch_of


def total(output):
    return sum(output.values()) if isinstance(output, dict) else output


@pytest.mark.referee
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * bool(index % 4)) for index, name in enumerate(KINDS)]
)
def test_the_gradient_loss_and_state_are_the_whole_batchs(name):
    kind, batches = KINDS[name], [batch_of(0), batch_of(1)]
    plain = kind.model()
    model, expected, wanted = copy.deepcopy(plain), [], 0
    seed_everything(1)

    def undisturbed(batch):
        (loss := total(kind.loss(plain, batch))).backward()
        expected.append(loss.detach())

    for batch in batches:
        held = referee.live()
        wanted = max(wanted, referee.peak_of(functools.partial(undisturbed, batch)) - held)
    step = autobatch.train_step(model)(lambda batch: kind.loss(model, batch))
    seed_everything(1)
    gc.collect()
    refused, gradient_bytes = referee.refused(), sum(p.nbytes for p in model.parameters() if p.requires_grad)
    # The second batch is added to the first one's gradients, of which the guard keeps a copy.
    with referee.capacity(referee.live() + int(0.4 * wanted) + 2 * gradient_bytes), logged() as log:
        actual = [total(step(batch)) for batch in batches]
    assert referee.refused() > refused
    assert (step.strategy in kind.strategies, step.stats.inexact_steps) == (True, 0), (step.strategy, log)
    share = 3e-2 if "autocast" in name else 2e-5
    assert_within_rounding(actual, expected, share)
    assert_within_rounding(gradients(model), gradients(plain), share)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_there_are_enough_kinds():
    assert len(KINDS) >= 40
