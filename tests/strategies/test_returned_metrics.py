"""Numbers and objects that a step makes in Python, and that look alike on the few rows that the analysis tries."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from tests.guard.twins import batch_of, mlp

# Each is given whether the prediction was right, for each row.
AS_THEY_LEFT_TORCH = {
    "a count": lambda right: right.sum().item(),
    "a count by int()": lambda right: int(right.float().sum()),
    "a count by float()": lambda right: float(right.sum()),
    "a count from NumPy": lambda right: right.sum().numpy(),
    "a mean": lambda right: right.float().mean().item(),
    "a flag": lambda right: right.any().item(),
    "a count beside constants": lambda right: (right.sum().item(), 0, 0.0),
}
MADE_IN_PYTHON = {
    "a count over the rows": lambda right: right.sum().item() / len(right),
    "a float count over the rows": lambda right: right.float().sum().item() / len(right),
    "a whole percentage": lambda right: 100 * right.sum().item() // len(right),
    "a rounded percentage": lambda right: round(100 * right.float().mean().item()),
    "a mean times the rows": lambda right: right.float().mean().item() * len(right),
    "a square": lambda right: right.float().mean().item() ** 2,
    "what is left of a count": lambda right: len(right) - (~right).float().sum().item(),
    "an object": lambda right: SimpleNamespace(count=right.sum()),
    "an object with rows": lambda right: SimpleNamespace(right=right),
}


def plain(value):
    return [each.tolist() for each in vars(value).values()] if type(value) is SimpleNamespace else pytest.approx(value)


@pytest.mark.parametrize("most_rows", [1, 8])
@pytest.mark.parametrize("is_mostly_right", [False, True])
@pytest.mark.parametrize("name", AS_THEY_LEFT_TORCH | MADE_IN_PYTHON)
def test_a_metric_is_the_whole_batchs(name, is_mostly_right, most_rows):
    def function(batch):
        scores = model(batch[0])
        return F.cross_entropy(scores, batch[1]), (AS_THEY_LEFT_TORCH | MADE_IN_PYTHON)[name](
            scores.argmax(1) == batch[1]
        )

    # One row in each eight differs from the rest, and from those that the analysis starts with.
    model, inputs = mlp(), batch_of(32)[0]
    is_right = (torch.arange(32) % 8 == 5) != is_mostly_right
    batch = inputs, (model(inputs).argmax(1) + ~is_right) % 3
    step = autobatch.train_step(model, exact=True)(function)
    with inject_oom(model[0], above=most_rows) as fault:
        _, metric = step(batch)
    assert fault.fired
    expected = function(batch)[1]
    assert (plain(metric) if type(metric) is SimpleNamespace else metric) == plain(expected)
    assert step.strategy == "accumulate" or name in MADE_IN_PYTHON


def test_with_the_users_weights_a_count_over_the_rows_is_averaged():
    @autobatch.train_step(model := mlp(), weight="rows")
    def step(batch):
        right = ((scores := model(batch[0])).argmax(1) == batch[1]).sum().item()
        return F.cross_entropy(scores, batch[1]), {"right": right, "accuracy": right / len(scores)}

    inputs = batch_of(32)[0]
    targets = (model(inputs).argmax(1) + (torch.arange(32) % 8 != 5)) % 3
    with inject_oom(model[0], above=8) as fault:
        _, metrics = step((inputs, targets))
    assert (bool(fault.fired), metrics) == (True, {"right": 4, "accuracy": 0.125})
