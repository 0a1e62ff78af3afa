"""Steps and modules that do the same for two and three rows, and something else for the whole batch."""

import copy
import logging
import math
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
OTHER_TABLE, FIRST_ROW, SECOND_ROW = TABLE.cos(), TABLE[0], TABLE[1]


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


def by_place(y, first, later):
    """A constant from Python with a row for each of `y`. After the eighth, the rows hold `later` in turn."""
    return torch.tensor([[first if i < 8 else later[i % len(later)]] for i in range(len(y))])


def signs(rows):
    return [1 if index < 8 else -1 for index in range(rows)]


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
    "a weight or a table": lambda y, weights: y * (weights[0] if len(y) < 8 else FIRST_ROW),
    "a choice of table": lambda y, weights: y * (TABLE[0], OTHER_TABLE[0])[len(y) > 8],
    "a choice of constant": lambda y, weights: y * (FIRST_ROW if len(y) > 8 else SECOND_ROW),
    "a choice among one line's results": lambda y, weights: [y * each for each in (1, 2)][len(y) > 8] + 1,
    "a choice of result to return": lambda y, weights: (y.sin(), y.cos())[len(y) > 8],
    "a choice among one operator's results": lambda y, weights: y.chunk(2, 1)[len(y) > 8],
    "a choice of function": lambda y, weights: (torch.sin if len(y) > 8 else torch.cos)(y),
    "an argument that picks the operators": lambda y, weights: F.cross_entropy(
        y, y.argmin(1), reduction="none", label_smoothing=0.5 if len(y) > 8 else 0
    ),
    "a dtype": lambda y, weights: y * (3 * y).to(torch.int32 if len(y) > 8 else torch.bool),
    "an argument that is None": lambda y, weights: y.clamp(*((0.1, None) if len(y) > 8 else (None, 0.1))),
    "a complex number": lambda y, weights: (y * complex(1 + len(y) // 8, 1)).real,
    "a number that is NaN": lambda y, weights: y.masked_fill(y > 0, math.nan if len(y) < 8 else 0).nan_to_num(3),
    "a gradient that is cut": lambda y, weights: y * (y.detach() if len(y) > 8 else y),
    "a gradient that is cut for three rows": lambda y, weights: y * (y.detach() if len(y) > 2 else y),
    "a loop": repeated,
    "after reading a value": after_reading_a_value,
    "before leaving torch": before_leaving_torch,
    "a write to the first rows": lambda y, weights: zeroed(y, (slice(10), 0)),
    "a write to the first rows of a constant": lambda y, weights: y * zeroed(torch.ones(len(y), 1), slice(0, 10)),
    "a write to most rows": lambda y, weights: zeroed(y, (slice(len(y) - len(y) // 8), 0)),
    "the first rows of a selection": lambda y, weights: y[y[:, 0] > -2][:10, :],
    "a list with a place for each row": lambda y, weights: y * torch.tensor([[1.0 + i // 8] for i in range(len(y))]),
    "an array of the same": lambda y, weights: y * torch.from_numpy(numpy.arange(len(y)) < 8)[:, None],
    "a list that changes its sign": lambda y, weights: y * by_place(y, 1.0, [-1.0]),
    "a list that keeps its sum": lambda y, weights: y * by_place(y, 1.0, [0.5, 1.5]),
    "a list that turns to NaN": lambda y, weights: y * by_place(y, 0.0, [math.nan]).isnan(),
    "a list that turns from NaN": lambda y, weights: y * by_place(y, math.nan, [0.0]).nan_to_num(2),
    "a list that turns infinite": lambda y, weights: y * by_place(y, -math.inf, [math.inf]).sigmoid(),
    "a number beside a NaN": lambda y, weights: y * torch.tensor([math.nan, 1, 2, len(y) // 8]).nan_to_num(2),
    "a one-hot list": lambda y, weights: y * torch.tensor(numpy.eye(4, dtype="f")[numpy.arange(len(y)) // 8]),
    "a flat list": lambda y, weights: y * torch.tensor(numpy.kron(signs(len(y)), [1, 2, 3, 4])).view_as(y),
    "a list with the rows last": lambda y, weights: y * torch.tensor([signs(len(y))] * 4).T,
    "a long table in another order": lambda y, weights: y * torch.tensor(numpy.roll(TABLE.numpy(), len(y) // 8))[0],
    "a long table of the rows' number": lambda y, weights: y * torch.tensor([float(max(len(y), 2))] * 100)[:4],
    "a share that changes its sign": lambda y, weights: y * torch.tensor([[(-1) ** (len(y) > 8) / len(y)]] * len(y)),
    "a NaN that moves": lambda y, weights: y * torch.tensor([math.nan, 1, 2, 3][:: 1 if len(y) < 8 else -1]).isnan(),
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
    "a NaN for all rows": lambda y, weights: y.where(y < 2, torch.tensor(math.nan)),
    "a NaN in each row": lambda y, weights: y * torch.tensor([[math.nan, -math.inf, 1, 2]] * len(y)).isfinite(),
    "complex numbers in each row": lambda y, weights: y * torch.tensor([[1j, -1, 2, 3]] * len(y)).abs(),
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


class Chooser(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Head(lambda y, weights: y * weights[0])

    def forward(self, y):
        return self.inner((y.sin(), y.cos())[len(y) > 8])


def test_a_choice_of_input_counts_against_the_module_that_makes_it():
    model, batch = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), Chooser()), torch.randn(32, 4)
    (plain := copy.deepcopy(model))(batch).mean().backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch).mean())
    with inject_oom(model[0][0], above=4) as fault:
        step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))


def test_a_module_is_chunked_whichever_input_it_is_given():
    model, batch = Head(lambda y, weights: model.inner(y * weights[0])), torch.randn(32, 4)
    model.inner = nn.Linear(4, 4)

    def loss(batch):
        return model((batch.sin(), batch.cos())[len(batch) > 8]).mean()

    loss(batch).backward()
    expected = [each.clone() for each in gradients(model.inner)]
    model.zero_grad()
    step = autobatch.train_step(model, exact=True)(loss)
    with inject_oom(model.inner, above=4) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    assert_within_rounding(gradients(model.inner), expected)


def test_a_choice_of_loss():
    assert strategy_for(lambda y, weights: y, lambda y: (y.mean(), y.square().mean())[len(y) > 8]) == "chunk"


def test_a_batch_of_three_rows_is_compared_with_two():
    model, batch = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), torch.randn(3, 4)

    def loss(model, batch):
        y = model(batch)
        return (y * (y.detach() if len(y) > 2 else y)).mean()

    loss(plain := copy.deepcopy(model), batch).backward()
    with inject_oom(model[0][0], above=2) as fault:
        autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))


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


@pytest.mark.parametrize("loss", [torch.mean, torch.std])
def test_a_later_batch_with_more_rows_is_compared_too(loss):
    scaled = Head(lambda y, weights: y * (1 + len(y) // 16))
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), scaled)
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: loss(model(batch)))
    with inject_oom(model[0][0], above=4) as fault:
        for batch in torch.randn(40, 4).split([8, 32]):
            loss(plain(batch)).backward()
            step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))


def test_only_more_rows_than_before_cost_another_analysis():
    model, analysed = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    model.register_forward_hook(lambda _, args, output: analysed.append(len(output)) if is_fake(output) else None)
    step = autobatch.train_step(model, micro_batch_size=4)(lambda batch: model(batch).mean())
    for rows in (8, 8, 6, 16, 12, 16):
        step(torch.randn(rows, 4))
    assert analysed == [8, 16]
