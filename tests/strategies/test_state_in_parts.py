"""State moves once for each batch, whichever module holds it, and even if it only starts to after the analysis."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients

MOVES = {
    "a float": lambda holder: setattr(holder, "gain", holder.gain / 2),
    "a counter": lambda holder: setattr(holder, "count", holder.count + 1),
    "a flag": lambda holder: setattr(holder, "is_odd", not holder.is_odd),
    "a tensor": lambda holder: setattr(holder, "scale", holder.scale / 2),
    "a new list": lambda holder: setattr(holder, "gains", [holder.gains[-1] / 2]),
    "a longer list": lambda holder: holder.gains.append(holder.gains[-1] / 2),
    "a shorter list": lambda holder: holder.names.pop(),
    "a dictionary's float": lambda holder: holder.table.update(gain=holder.table["gain"] / 2),
    "a shorter dictionary": lambda holder: holder.table.popitem(),
}
MODULES = {"its own": lambda model: model[0][1], "the model": lambda model: model, "another": lambda model: model[2]}
OBJECTS = {
    "its object": lambda model: model[0][1].held,
    "another's object": lambda model: model[2].held,
    "a named object": lambda _: SimpleNamespace(),
}
# For an object, the guard goes by its tensors and floats.
CASES = [(holder, move) for holder in MODULES for move in MOVES]
CASES += [(holder, move) for holder in OBJECTS for move in MOVES if "float" in move or "longer" in move]
LOSSES = {"accumulate": lambda y: y.square().mean(), "chunk": torch.std}


def block():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def prepared(holder_name, move, loss):
    """A hook in the first block moves the state while the model's `is_moving` is set, and the loss reads all of it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(block(), nn.Linear(4, 4)), block(), nn.Linear(4, 4))
    model[0][1].held, model[2].held = SimpleNamespace(), SimpleNamespace()
    holder = (MODULES | OBJECTS)[holder_name](model)
    vars(holder).update(gain=1.0, count=1, is_odd=False, scale=torch.ones(()), gains=[1.0], names=list("a" * 99))
    holder.table = dict.fromkeys(["gain", *range(99)], 1.0)
    model[0][1].register_forward_pre_hook(lambda *_: (model.is_moving and MOVES[move](holder), None)[1])

    def step(batch):
        value = LOSSES[loss](model(batch)) * holder.scale * holder.gain * holder.gains[-1] * holder.table["gain"]
        return value * (holder.count + holder.is_odd + len(holder.names) + len(holder.table))

    return model, step


def strategies_of_exact_run(holder, move, loss, moving):
    (model, guarded), (plain, unguarded), strategies = prepared(holder, move, loss), prepared(holder, move, loss), []
    step = autobatch.train_step(model, exact=True)(guarded)
    with inject_oom(model[0][0][0], above=4) as fault:
        for model.is_moving in moving:
            plain.is_moving = model.is_moving
            step(batch := torch.randn(16, 4))
            unguarded(batch).backward()
            strategies.append(step.strategy)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    return strategies


@pytest.mark.parametrize(("holder", "move"), CASES)
def test_a_module_that_moves_state_is_not_chunked_but_those_inside_it_are(holder, move):
    assert strategies_of_exact_run(holder, move, "accumulate", [True] * 2) == ["chunk"] * 2


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("holder", "move"), CASES)
def test_state_that_starts_to_move_after_the_analysis(holder, move, loss):
    # A healthy step would not save all its objects in the fifth call.
    assert strategies_of_exact_run(holder, move, loss, [False] * 4 + [True] * 2) == [loss] * 4 + ["chunk"] * 2


@pytest.mark.parametrize("start", [0, 4])
def test_a_variable_that_the_step_moves_beside_a_chunked_module_does_not_keep_it_from_being_chunked(start):
    def prepared():
        torch.manual_seed(0)
        model, schedule = nn.Sequential(block()), SimpleNamespace(gain=1.0)

        def step(batch, is_moving):
            schedule.gain /= 1 + is_moving
            return model(batch).std() * schedule.gain

        return model, step

    (model, guarded), (plain, unguarded) = prepared(), prepared()
    step = autobatch.train_step(model, exact=True)(guarded)
    with inject_oom(model[0][0], above=4) as fault:
        for index, batch in enumerate(torch.randn(6, 16, 4)):
            step(batch, index >= start)
            unguarded(batch, index >= start).backward()
    assert (fault.fired, step.stats.recoveries, step.strategy) == (2, 2, "chunk")
    assert_within_rounding(gradients(model), gradients(plain))
