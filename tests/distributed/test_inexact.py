"""An inexact split on several ranks, each of which guesses from its own rows how the loss is weighted."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

import autobatch
from tests.checks import assert_within_rounding, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import WRAPPERS, batch_for, build


def loss_of(model, batch):
    """The rows meet before the model. The first rank sums, and the second takes a mean over the rows with a label."""
    scores = model(batch - 0.1 * batch.mean(0)) * torch.tensor([1.0, -1.0])
    labels = torch.where(batch[:, 0] > -1, 0, -100)
    return F.cross_entropy(scores, labels, reduction="mean" if dist.get_rank() else "sum")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_ranks_that_guess_differently_stay_in_step(name):
    (model, net, optimizer), (plain, _, plain_optimizer) = build(name), build(name)

    @autobatch.train_step(model, optimizer)
    def step(batch):
        with on_rank(0, net, above=0 if len(batch) > 6 else 6):
            return loss_of(model, batch)

    for index in range(2):
        step(batch := batch_for(index, 12))
        for half in batch.chunk(2):
            share = (half[:, 0] > -1).sum() / (batch[:, 0] > -1).sum() if dist.get_rank() else 1
            (loss_of(plain, half) * share).backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    assert everyones((step.strategy, step.stats.recoveries > 0)) == [("inexact", True)] * 2
    assert_within_rounding(weights(model), weights(plain))
