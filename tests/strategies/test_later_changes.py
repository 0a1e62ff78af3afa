"""Steps that come to do something else after they were analysed, with the same lines of code."""

import copy
import itertools

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh())
        self.rate, self.is_due = 1.0, False

    def forward(self, x):
        if self.is_due:
            self.rate *= 0.5
        return super().forward(x)


def another_axis(model, schedule, x, is_later):
    return model(x).softmax(0 if is_later else 1).square().mean()


def other_axes(model, schedule, x, is_later):
    return (model(x).roll(1, 0 if is_later else 1) * x).mean()


def another_reduction(model, schedule, x, is_later):
    return (torch.std if is_later else torch.mean)(model(x))


def a_penalty_on_a_sum(model, schedule, x, is_later):
    penalty = model[0][0].weight.square().sum()
    return model(x).sum() + (penalty if is_later else 0)


def a_modules_schedule(model, schedule, x, is_later):
    if is_later:
        model[0].rate *= 0.5
    return model(x).square().mean()


def a_schedule_of_its_own(model, schedule, x, is_later):
    if is_later:
        schedule["rate"] *= 0.5
    return model(x).square().mean()


def a_schedule_inside_a_chunked_block(model, schedule, x, is_later):
    model[0].is_due = is_later
    return model(x).std()


@pytest.mark.parametrize(
    "loss",
    [
        another_axis,
        other_axes,
        another_reduction,
        a_penalty_on_a_sum,
        a_modules_schedule,
        a_schedule_of_its_own,
        a_schedule_inside_a_chunked_block,
    ],
)
def test_the_step_is_analysed_again(loss):
    model, batch, schedule = nn.Sequential(Block(), Block()), torch.randn(12, 4), {"rate": 1.0}
    plain, plain_schedule = copy.deepcopy((model, schedule))
    step = autobatch.train_step(model, exact=True)(lambda x, is_later: loss(model, schedule, x, is_later))
    with inject_oom(model[1][0], above=4) as fault:
        for is_later in (False, True):
            step(batch, is_later)
            loss(plain, plain_schedule, batch, is_later).backward()
    assert (bool(fault.fired), step.stats.split_steps) == (True, 2)
    assert_within_rounding(gradients(model), gradients(plain))
    assert (model[0].rate, schedule) == (plain[0].rate, plain_schedule)


def test_one_of_torchs_layers_comes_to_work_along_the_rows_in_a_chunked_module():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1), Block()), torch.randn(12, 4)
    plain, strategies = copy.deepcopy(model), []
    step = autobatch.train_step(model, exact=True)(lambda x: model(x).std())
    with inject_oom(model[2][0], above=4) as fault:
        for axis in (1, 0):
            model[1].dim = plain[1].dim = axis
            step(x)
            strategies.append(step.strategy)
            plain(x).std().backward()
    assert fault.fired
    assert strategies == ["chunk", "chunk"]
    assert_within_rounding(gradients(model), gradients(plain))


EXTRAS = {
    "none": lambda scores, loss: None,
    "zero": lambda scores, loss: 0.0,
    "empty": lambda scores, loss: {},
    "loss": lambda scores, loss: loss,
    "rows": lambda scores, loss: scores,
}


@pytest.mark.parametrize("weight", [None, "rows"])
@pytest.mark.parametrize(("first", "later"), list(itertools.permutations(EXTRAS, 2)))
def test_an_output_that_is_returned_only_now_and_then(first, later, weight):
    model, x = Block(), torch.randn(12, 4)

    def function(x, extra):
        loss = (scores := model(x)).square().mean()
        return loss, EXTRAS[extra](scores, loss)

    step = autobatch.train_step(model, weight=weight)(function)
    with inject_oom(model[0], above=3) as fault:
        outputs = [step(x, extra) for extra in (first, later)]
    assert fault.fired
    for output, extra in zip(outputs, (first, later), strict=True):
        torch.testing.assert_close(output, function(x, extra))


# Each leaves the rows as they are while `k` is 0.
CHANGES_OF_ROWS = {
    "the first are dropped": lambda y, k: y[k:],
    "padding at the end is dropped": lambda y, k: y[: len(y) - k],
    "every other is kept": lambda y, k: y[:: k + 1],
    "they are tiled": lambda y, k: y.repeat(k + 1, 1) * y.repeat_interleave(k + 1, 0),
    "they are padded": lambda y, k: nn.functional.pad(y, (0, 0, k, 0), value=1.0),
    "halves are averaged": lambda y, k: y.view(k + 1, -1, 3).mean(0),
}


class Selecting(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.layers, self.change = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), change

    def forward(self, x, k):
        return self.change(self.layers(x), k)


@pytest.mark.parametrize("reduce", [torch.mean, torch.std], ids=["accumulated", "chunked"])
@pytest.mark.parametrize("name", CHANGES_OF_ROWS)
def test_a_number_that_comes_to_change_the_rows_is_noticed_at_once(name, reduce):
    model = Selecting(CHANGES_OF_ROWS[name])
    plain, step = copy.deepcopy(model), autobatch.train_step(model)(lambda x, k: reduce(model(x, k).square()))
    with inject_oom(model.layers[0], above=4) as fault:
        for k in (0, 1):
            reduce(plain(batch := torch.randn(16, 3), k).square()).backward()
            step(batch, k)
            assert_within_rounding(gradients(model), gradients(plain))
    assert (bool(fault.fired), step.strategy) == (True, "chunk")


@pytest.mark.parametrize("name", CHANGES_OF_ROWS)
def test_it_is_also_noticed_in_what_a_step_returns(name):
    model = Selecting(CHANGES_OF_ROWS[name])
    plain, step = copy.deepcopy(model), autobatch.infer_step(model)(model)
    with inject_oom(model.layers[0], above=4) as fault:
        for k in (0, 1):
            torch.testing.assert_close(step(batch := torch.randn(16, 3), k), plain(batch, k))
    assert fault.fired
