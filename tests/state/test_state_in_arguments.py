"""State that the caller passes to each call of a step, as in truncated backpropagation through time."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(3, 5, batch_first=True), nn.Sequential(nn.Linear(5, 3), nn.Tanh())


def hidden_in_a_container(model, rows, state):
    outputs, hidden = model.rnn(rows, state[0])
    state[0] = hidden.detach()
    return model.head(outputs).square().mean()


def hidden_by_name(model, rows, state):
    outputs, hidden = model.rnn(rows, state["hidden"][None])
    state["hidden"] = hidden[0].detach()
    return model.head(outputs).square().mean()


def takes_one_out(model, rows, state):
    return model.head(model.rnn(rows, state.pop())[0]).square().mean()


def tensor_dict():
    return TensorDict(hidden=torch.zeros(8, 5), batch_size=[8])


def count_beside_a_list(model, rows, state):
    state.means.append(rows.mean())
    state.count += 1
    return (model.head(model.rnn(rows)[0]) - sum(state.means) / state.count).square().mean()


def count_beside_an_array(model, rows, state):
    state.count += 1
    state.mean += (rows.numpy().mean((0, 1)) - state.mean) / state.count
    return (model.head(model.rnn(rows)[0]) - torch.tensor(state.mean)).square().mean()


def only_cast(model, rows, state):
    state["first"] = state["first"].float()
    return model.head(model.rnn(rows, state["first"])[0]).square().mean()


def only_in_place(model, rows, state):
    return model.head(model.rnn(rows, state["first"].clamp_(max=0.5))[0]).square().mean()


CASES = {
    "a list": (hidden_in_a_container, lambda: [None], "chunk"),
    "a dictionary": (hidden_in_a_container, lambda: {0: torch.zeros(1, 8, 5)}, "chunk"),
    "a TensorDict": (hidden_by_name, tensor_dict, "chunk"),
    "a list that shrinks": (takes_one_out, lambda: [torch.full((1, 8, 5), each / 6) for each in range(6)], "chunk"),
    "a count beside a list": (count_beside_a_list, lambda: SimpleNamespace(means=[], count=0), "chunk"),
    "a count beside an array": (
        count_beside_an_array,
        lambda: SimpleNamespace(mean=np.zeros(3, "f"), count=0),
        "chunk",
    ),
    "only in place": (only_in_place, lambda: {"first": torch.ones(1, 8, 5)}, "accumulate"),
    "only a cast": (only_cast, lambda: {"first": torch.ones(1, 8, 5).half()}, "accumulate"),
}


@pytest.mark.parametrize("calls_before", [0, 2])
@pytest.mark.parametrize("name", CASES)
def test_it_moves_once_for_each_batch(name, calls_before):
    loss, make, strategy = CASES[name]
    model, batches, state, plain_state = Recurrent(), torch.randn(5, 8, 4, 3), make(), make()
    plain = copy.deepcopy(model)
    step = autobatch.train_step(model, exact=True)(lambda rows, state: loss(model, rows, state))
    losses = [step(rows, state) for rows in batches[:calls_before]]
    with inject_oom(model.head[1], above=4) as fault:
        losses += [step(rows, state) for rows in batches[calls_before:]]
    expected = []
    for rows in batches:
        expected.append(loss(plain, rows, plain_state))
        expected[-1].backward()
    assert fault.fired
    torch.testing.assert_close(losses, expected)
    assert_within_rounding(gradients(model), gradients(plain))
    assert step.strategy == strategy
