"""Nested tensors, whose rows differ in length: in the batch, inside the step and among its outputs."""

import copy

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.distributed.wrapping import Unit


def nested(rows, layout=torch.jagged):
    return torch.nested.nested_tensor(list(rows), layout=layout)


def split(batch, size):
    rows = batch.unbind()
    return [nested(rows[start : start + size], batch.layout) for start in range(0, len(rows), size)]


def sequences():
    return [torch.randn(1 + row % 5, 4) for row in range(24)]


def mean_over_tokens(model, batch):
    return model(batch).values().square().mean()


def recovered(loss, batch, **options):
    """Checks the gradients, and returns the strategy."""
    plain = copy.deepcopy(model := nn.Sequential(*(Unit(4) for _ in range(4))))
    loss(plain, batch).backward()
    step = autobatch.train_step(model, **options)(lambda batch: loss(model, batch))
    with inject_oom(model[2].up) as fault:
        step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    return step.strategy


def test_a_nested_batch_runs_whole():
    assert recovered(mean_over_tokens, nested(sequences())) == "checkpoint"


@pytest.mark.parametrize("first", [0, 1], ids=["the first row is empty", "it is not"])
def test_a_module_that_is_given_one_is_not_chunked(first):
    rows = [torch.randn(first, 4), *sequences()]
    assert recovered(lambda model, rows: mean_over_tokens(model, nested(rows)), rows) == "checkpoint"


def test_the_users_split_and_weight():
    options = {"split": split, "weight": lambda batch: len(batch.values())}
    assert recovered(mean_over_tokens, nested(sequences()), **options) == "accumulate"


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=["jagged", "strided"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_outputs_are_joined(layout):
    model, batch = nn.Sequential(nn.Linear(4, 3), nn.ReLU()), nested(sequences(), layout)
    step = autobatch.infer_step(model, split=split)(lambda batch: model(batch))
    with inject_oom(model[0], above=7) as fault:
        output = step(batch)
    assert (bool(fault.fired), step.strategy, output.layout) == (True, "accumulate", layout)
    assert_within_rounding(output.unbind(), model(batch).detach().unbind())
