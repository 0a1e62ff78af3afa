"""An inexact split keeps the scale of the gradients: means are averaged, and sums are added."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients


def two_views(first, second, **options):
    """SimCLR's loss, in which each view has to find the other among all of the batch's."""
    views, rows = F.normalize(torch.cat([first, second])), len(first)
    scores = (views @ views.T).masked_fill(torch.eye(2 * rows, dtype=torch.bool), -1e9)
    return F.cross_entropy(scores, torch.arange(2 * rows).roll(rows), **options)


def terms(first, second):
    scores = F.normalize(first) @ F.normalize(second).T
    return scores.logsumexp(1) - scores.diagonal()


def masked_mean(first, second):
    mask = first[:, 0].isfinite()
    return (terms(first, second) * mask).sum() / mask.sum() + 0.1


def ordered_pairs(first, second, zero):
    """As in libraries for metric learning, which return zero if they find no pairs."""
    one, other = torch.where(first[:, None, 0] > first[:, 0] + 0.01)
    if not len(one):
        return zero
    return (first[one] * second[other]).mean()


MEANS = {
    "early return": lambda a, b: ordered_pairs(a, b, (a * 0).sum()),
    "early return of a constant": lambda a, b: ordered_pairs(a, b, torch.zeros((), requires_grad=True)),
    "cross-entropy": two_views,
    "label smoothing": lambda a, b: (
        0.1 + F.cross_entropy(F.normalize(a) @ F.normalize(b).T, torch.arange(len(a)), label_smoothing=0.1)
    ),
    "sum over the count": lambda a, b: two_views(a, b, reduction="sum") / (2 * len(a)),
    "bound on the mutual information": lambda a, b: terms(a, b).mean() + 0.1 * math.log(len(a)),
    "a mean that outweighs a summed loss": lambda a, b: (
        F.mse_loss(a, b.detach() + 1, reduction="sum") + 100 * a.softmax(1).mean(0).sum().square()
    ),
    "sum over a tensor of the count": lambda a, b: two_views(a, b, reduction="sum") / torch.tensor(2 * len(a)),
    "a count that is zero on copies of a row": lambda a, b: (
        a.square().sum() / max(1, (b[:, None, 0] > b[:, 0] + 0.01).sum().item())
    ),
    "masked mean": masked_mean,
    "two terms": lambda a, b: 2 * terms(a, b).mean() + 0.2 * F.cosine_similarity(a, b).mean(),
    "sum over a matrix of features": lambda a, b: (a.T @ b / len(a)).square().sum(),
}
SUMS = {
    "summed cross-entropy": lambda a, b: two_views(a, b, reduction="sum"),
    "sum that grows a tenth less, as under dropout": lambda a, b: (
        1 + F.cross_entropy(a - b.mean(0), torch.zeros(len(a), dtype=torch.long), reduction="sum")
    ),
    "summed loss and a mean that outweighs three rows": lambda a, b: (
        F.mse_loss(a, b.detach() + 1, reduction="sum") + 20 * a.softmax(1).mean(0).sum().square()
    ),
    "mean times the count": lambda a, b: terms(a, b).mean() * len(a),
    "sum and a small mean": lambda a, b: a.square().sum() + 0.001 * terms(a, b).mean(),
    "sum over a mean": lambda a, b: a.square().sum() / b.square().mean(),
}


@pytest.mark.parametrize("name", MEANS | SUMS)
def test_the_gradient_is_that_of_accumulation_by_hand(name):
    model, rows = nn.Linear(5, 4), torch.randn(8, 5)
    plain, batch = copy.deepcopy(model), {"first": rows, "second": rows + 0.01 * torch.randn(8, 5)}

    def loss_of(model, first, second):
        return (MEANS | SUMS)[name](model(first), model(second))

    step = autobatch.train_step(model)(lambda batch: loss_of(model, **batch))
    with inject_oom(model, above=4) as fault:
        loss = step(batch)
    halves = zip(*(each.chunk(2) for each in batch.values()), strict=True)
    expected = sum(loss_of(plain, *half) for half in halves) / (2 if name in MEANS else 1)
    expected.backward()
    torch.testing.assert_close(loss, expected)
    assert (step.strategy, fault.fired > 0) == ("inexact", True)
    assert_within_rounding(gradients(model), gradients(plain))
