"""Steps and modules that do the same for two and three rows, and something else for the whole batch."""

import copy
import logging
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from autobatch.torch_internals import is_fake
from tests.checks import assert_within_rounding, gradients

TABLE = torch.linspace(-9, 9, 160).view(40, 4).sin()


def repeated(y, weights):
    for _ in range(1 + len(y) // 8):
        y = y.sin()
    return y


def after_reading_a_value(y, weights):
    y.max().item()
    return y * (1 + len(y) // 8)


def before_leaving_torch(y, weights):
    y = y * (1 + len(y) // 8)
    y.tolist()
    return y


def zeroed(y, index):
    y = y.clone()
    y[index] = 0
    return y


DEPENDENT = {
    "a row of a table": lambda y, weights: y * TABLE[len(y) // 8],
    "a slice of a table": lambda y, weights: y * TABLE[len(y) // 8 :][:1],
    "a sum over part of a table": lambda y, weights: y * TABLE[: 1 + len(y) // 8].sum(0),
    "a range": lambda y, weights: y * torch.arange(len(y) // 8, len(y) // 8 + 4),
    "a new tensor": lambda y, weights: y * torch.tensor(1.0 + len(y) // 8),
    "an activation's slope": lambda y, weights: F.leaky_relu(y, 0.1 + len(y) // 8),
    "padding": lambda y, weights: F.pad(y, (len(y) // 8, -(len(y) // 8))),
    "a choice of tensor": lambda y, weights: y + (y.sin(), y.cos())[len(y) > 8],
    "a choice of weight": lambda y, weights: y * (weights[0] if len(y) < 8 else weights[1]),
    "a branch": lambda y, weights: y.sin() if len(y) < 8 else y.cos(),
    "a loop": repeated,
    "after reading a value": after_reading_a_value,
    "before leaving torch": before_leaving_torch,
    "a write to the first rows": lambda y, weights: zeroed(y, (slice(10), 0)),
    "a write to the first rows of a constant": lambda y, weights: y * zeroed(torch.ones(len(y), 1), slice(0, 10)),
    "a write to most rows": lambda y, weights: zeroed(y, (slice(len(y) - len(y) // 8), 0)),
    "the first rows of a selection": lambda y, weights: y[y[:, 0] > -2][:10, :],
    "a list with a place for each row": lambda y, weights: y * torch.tensor([[1.0 + i // 8] for i in range(len(y))]),
    "an array of the same": lambda y, weights: y * torch.from_numpy(numpy.arange(len(y)) < 8)[:, None],
}
SELECTIONS = {
    "a known mask": lambda y: y[torch.ones(len(y), dtype=torch.bool)],
    "a mask from the model": lambda y: y[y > -2],
    "a mask of columns": lambda y: y[:, TABLE[0] != TABLE[0, 1]],
    "masked_select": lambda y: y.masked_select(torch.ones(len(y), 1, dtype=torch.bool)),
    "nonzero": lambda y: y[(y[:, 0] > -2).nonzero()[:, 0]],
}
INDEPENDENT = {
    "another kernel for many rows": lambda y, weights: torch.cdist(y, TABLE[:4]),
    "another path for fake tensors": lambda y, weights: y + 0 if is_fake(y) else y * 1,
    "a broadcast axis": lambda y, weights: y * TABLE[:1][: len(y)],
    "a write to all rows": lambda y, weights: zeroed(y, (slice(len(y)), 0)),
    "a bound beyond another axis": lambda y, weights: y[:, :10],
    "a list that is alike in each row": lambda y, weights: y * torch.tensor([[0.1, -0.1, 0.3, -0.3]] * len(y)),
}
READINGS = {
    "a check for NaN": lambda y: y.isfinite().all() or 1 / 0,
    "a distribution's check": lambda y: torch.distributions.Categorical(logits=y),
    "equal": lambda y: y.equal(y) or 1 / 0,
    "many numbers": lambda y: [y.mean().item() for _ in range(20)],
}


class Head(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(torch.randn(2, 4).unbind())

    def forward(self, y):
        return self.function(y, self.weights)


def strategy_for(function, loss):
    """Also checks the loss and the gradients."""
    model, batch = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), Head(function)), torch.randn(32, 4)
    plain = copy.deepcopy(model)
    (expected := loss(plain(batch))).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model(batch)))
    with inject_oom(model[0][0], above=4) as fault:
        actual = step(batch)
    assert fault.fired
    assert_within_rounding([actual, *gradients(model)], [expected.detach(), *gradients(plain)])
    return step.strategy


@pytest.mark.parametrize("loss", [torch.mean, torch.std])
@pytest.mark.parametrize("function", DEPENDENT.values(), ids=DEPENDENT)
def test_such_code_sees_the_whole_batch(function, loss):
    assert strategy_for(function, loss) == "chunk"


@pytest.mark.parametrize("function", INDEPENDENT.values(), ids=INDEPENDENT)
def test_other_differences_are_not_held_against_a_step(function):
    assert strategy_for(function, torch.mean) == "accumulate"


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_code_after_a_mask_is_compared_too(select):
    assert strategy_for(lambda y, weights: select(y) * (1 + len(y) // 8), torch.sum) == "chunk"


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_a_mask_alone_is_not_held_against_a_step(select):
    assert strategy_for(lambda y, weights: select(y), torch.mean) == "accumulate"


@pytest.mark.parametrize("read", READINGS.values(), ids=READINGS)
@pytest.mark.parametrize(("rows", "strategy"), [(8, "chunk"), (64, "accumulate")])
def test_code_after_a_value_is_read_is_compared_too(read, rows, strategy):
    def scaled(y, weights):
        read(y)
        return y * (1 + len(y) // rows)

    assert strategy_for(scaled, torch.mean) == strategy


@pytest.mark.parametrize("bound", [min, max])
def test_a_denominator_with_a_bound(bound):
    assert strategy_for(lambda y, weights: y[y[:, 0] > -2], lambda y: y.sum() / bound(len(y), 10)) == "chunk"


def test_torch_logs_no_error_of_a_run_on_fake_tensors():
    def failing_on_fakes(y, weights):
        return y @ TABLE if is_fake(y) else y

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    with mock.patch.object(logger, "callHandlers") as logged:
        assert strategy_for(failing_on_fakes, torch.std) == "chunk"
    assert (logged.call_args_list, logger.disabled) == ([], False)
