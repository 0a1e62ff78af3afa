"""Steps that choose by a value that they read from their data. One row differs, and the analysis does not try it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients

TABLE = torch.linspace(-9, 9, 32).view(8, 4).sin()
FIRST, SECOND = TABLE[0], TABLE[1]

CHOOSING = {
    "a tensor": lambda y, x: y * (FIRST if (x > 1).any() else SECOND),
    "a function": lambda y, x: (torch.sin if (x > 1).any() else torch.cos)(y),
    "a gradient": lambda y, x: y * (y.detach() if (x > 1).any() else y),
    "a slice": lambda y, x: y[:, :2] if (x > 1).any() else y,
    "an index": lambda y, x: y * TABLE[x.long().max().item()],
    "an index from a float": lambda y, x: y * TABLE[int(x.max())],
    "a slope": lambda y, x: F.leaky_relu(y - 1, x.max().item()),
    "a mode": lambda y, x: F.gelu(y, approximate="tanh" if x.max().item() > 1 else "none"),
    "a slope from a length": lambda y, x: F.leaky_relu(y - 1, len(x[x > 1]) / 2),
    "a list for the rows": lambda y, x: y * torch.tensor([[x.max().item()]] * len(y)),
    "a long list": lambda y, x: y * torch.tensor([x.max().item()] * 100)[:4],
}
LOOKING = {
    "a check that every row passes": lambda y, x: y if (x < 9).all() else None,
    "a float for a log": lambda y, x: (y, x.max().item())[0],
    "a whole number in a message": lambda y, x: (y, f"{x.long().max()}")[0],
}


def run(terms_of, *, has_odd_row=True, extras_of=lambda x: None):
    """The strategy and the extras. Also checks the gradients."""
    model, batch = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), torch.rand(4).repeat(32, 1)
    batch[21, 0] += 2 * has_odd_row
    terms_of((plain := copy.deepcopy(model))(batch), batch).square().mean().backward()
    step = autobatch.train_step(model, exact=True)(lambda x: (terms_of(model(x), x).square().mean(), extras_of(x)))
    with inject_oom(model[0][0], above=4) as fault:
        _, extras = step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    return step.strategy, extras


@pytest.mark.parametrize("terms_of", CHOOSING.values(), ids=CHOOSING)
def test_the_whole_batch_makes_the_choice(terms_of):
    assert run(terms_of) == ("chunk", None)


@pytest.mark.parametrize("name", ["a tensor", "an index", "a slope"])
def test_micro_batches_that_all_choose_alike_are_accumulated(name):
    assert run(CHOOSING[name], has_odd_row=False) == ("accumulate", None)


@pytest.mark.parametrize("terms_of", LOOKING.values(), ids=LOOKING)
def test_looking_at_a_value_is_no_choice(terms_of):
    assert run(terms_of) == ("accumulate", None)


def test_a_returned_number_may_differ_between_micro_batches():
    assert run(lambda y, x: y, extras_of=lambda x: x.long().max().item()) == ("accumulate", 2)
