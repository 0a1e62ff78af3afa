"""A loss composed at random is exact, or counted as inexact."""

import copy

import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients

# Each takes and gives (rows, 4), with the batch's mask of the same shape.
OPERATORS = {
    "tanh": lambda x, m: x.tanh(),
    "square": lambda x, m: x.square(),
    "mask": lambda x, m: x * m,
    "where": lambda x, m: x.where(m, 0.5),
    "softmax": lambda x, m: x.softmax(1),
    "softmax over rows": lambda x, m: x.softmax(0),
    "cumsum": lambda x, m: x.cumsum(1),
    "cumsum over rows": lambda x, m: x.cumsum(0),
    "sort": lambda x, m: x.sort(1).values,
    "sort the rows": lambda x, m: x.sort(0).values,
    "centre": lambda x, m: x - x.mean(1, keepdim=True),
    "centre the batch": lambda x, m: x - x.mean(0),
    "by the largest": lambda x, m: x / (1 + x.detach().abs().max()),
    "by the largest, as a number": lambda x, m: x / (1 + x.abs().max().item()),
    "by the rows": lambda x, m: x / len(x),
    "by their root": lambda x, m: x / len(x) ** 0.5,
    "times the rows": lambda x, m: x * len(x),
    "by the count": lambda x, m: x / m.sum().clamp(min=1),
    "flip": lambda x, m: x + x.flip(1),
    "flip the rows": lambda x, m: x * x.flip(0),
    "regroup": lambda x, m: x.reshape(4, -1).T,
    "regroup within rows": lambda x, m: x.reshape(-1, 2, 2).transpose(1, 2).reshape(-1, 4),
    "there and back": lambda x, m: x.T.flatten().view(4, -1).T,
    "first row": lambda x, m: x * x[:1],
    "gram": lambda x, m: x @ x.T @ x / 10,
    "layer norm": lambda x, m: F.layer_norm(x, [4]),
    "batch norm": lambda x, m: F.batch_norm(x, None, None, training=True),
    "write a column": lambda x, m: (y := x.clone(), y[:, 0].mul_(2))[0],
    "write a row": lambda x, m: (y := x.clone(), y[0].mul_(2))[0],
    "write by mask": lambda x, m: x.clone().index_put_((m,), torch.tensor(0.1)),
    "branch": lambda x, m: x * 2 if m.all(1).any() else x,
}
REDUCTIONS = {
    "mean": lambda x, m: x.mean(),
    "sum": lambda x, m: x.sum(),
    "masked": lambda x, m: (x * m).sum() / m.sum(),
    "selected": lambda x, m: x[m].mean(),
    "selected, over its length": lambda x, m: x[m].sum() / max(len(x[m]), 1),
    "smoothed": lambda x, m: x.sum() / (m.sum() + 1),
    "by column": lambda x, m: ((x * m).sum(0) / (m.sum(0) + 1)).mean(),
    "norm": lambda x, m: x.norm(),
    "variance": lambda x, m: x.var(),
    "logsumexp": lambda x, m: x.flatten().logsumexp(0),
    "classes": lambda x, m: F.cross_entropy(x, m.sum(1) - 1, ignore_index=-1),
    "mean of means": lambda x, m: x.mean(0).mean(),
    "square of the mean": lambda x, m: x.mean(0).square().sum(),
}
COMBINATIONS = {"add": lambda a, b: a + 0.5 * b, "first": lambda a, b: 2 - a, "product": lambda a, b: a * b.detach()}
TERM = st.tuples(st.lists(st.sampled_from(sorted(OPERATORS)), max_size=2), st.sampled_from(sorted(REDUCTIONS)))


@pytest.mark.slow
@settings(max_examples=150)
@given(
    terms=st.tuples(TERM, TERM),
    combination=st.sampled_from(sorted(COMBINATIONS)),
    seed=st.integers(0, 99),
    fails_whole=st.booleans(),
)
def test_exact_or_counted_as_inexact(terms, combination, seed, fails_whole):
    def loss(model, batch):
        scores, values = model(batch[0]), []
        for names, reduction in terms[: 1 if combination == "first" else 2]:
            x = scores
            for name in names:
                x = OPERATORS[name](x, batch[1])
            values.append(REDUCTIONS[reduction](x, batch[1]))
        return COMBINATIONS[combination](values[0], values[-1])

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)).double()
    batch = (
        torch.randn(10, 3).double(),
        torch.rand(10, 4) < torch.tensor([0.9, 0.5, 0.5, 0, 0, 0, 0.3, 0.3, 0.6, 1])[:, None],
    )
    plain = copy.deepcopy(model)
    (expected := loss(plain, batch)).backward()
    step = autobatch.train_step(model)(lambda batch: loss(model, batch))
    with inject_oom(model if fails_whole else model[0], above=3) as fault:  # the first leaves no exact way but a split
        actual = step(batch)
    event(step.strategy)
    assert fault.fired
    assert step.stats.inexact_steps == (step.strategy == "inexact")
    assert fails_whole or step.strategy != "inexact"
    if not step.stats.inexact_steps:
        assert_within_rounding(
            [actual, *gradients(model), torch.ones(())], [expected.detach(), *gradients(plain), torch.ones(())]
        )
