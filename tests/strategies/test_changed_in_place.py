"""What a block changes in place is changed once, however often it is recomputed, or the strategy is not used."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.state.saved import SMALL_ELEMENTS
from tests.checks import assert_identical, gradients, run_out_unless_checkpointed


class Block(nn.Module):
    """Adds to a total and a count, which it also reads."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, context):
        owner, hidden = context or self, self.linear(x).tanh()
        owner.total += hidden.square().mean()
        owner.count += 1
        owner.terms.append(hidden.mean())
        return (x + hidden * (owner.total.detach().mean() / owner.count)).tanh()


def reset(owner, shape):
    owner.total, owner.count, owner.terms = torch.zeros(shape), torch.zeros(()), []


class Net(nn.Module):
    def __init__(self, place="argument", *, hands_on=False, shape=()):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.place, self.hands_on, self.shape = place, hands_on, shape

    def forward(self, x):
        context = SimpleNamespace() if self.place == "argument" else None
        for each in [context] if context else self.blocks:
            reset(each, self.shape)
        for block in [*self.blocks] * 2:
            x = block(x, context)
        owner = context or self.blocks[0]
        result = x.square().mean() + owner.total.mean(), owner.total, owner.count, owner.terms
        if self.hands_on:
            reset(owner, self.shape)
        return result

    def out_of_memory_unless_checkpointed(self, x):
        run_out_unless_checkpointed(self)
        return self(x)


@pytest.mark.parametrize("route", ["strategy", "by hand"])
@pytest.mark.parametrize("hands_on", [False, True])
@pytest.mark.parametrize("place", ["argument", "attribute"])
def test_a_running_total_moves_once(place, hands_on, route):
    model, batch = Net(place, hands_on=hands_on), torch.randn(1, 4)
    plain = copy.deepcopy(model)
    expected = plain(batch)
    expected[0].backward()
    if route == "strategy":
        step = autobatch.train_step(model)(model.out_of_memory_unless_checkpointed)
        found = step(batch)
        assert step.strategy == "checkpoint"
    else:
        autobatch.checkpoint_activations(model)
        found = model(batch)
        found[0].backward()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_identical(gradients(model), gradients(plain))


def test_a_total_too_large_to_copy_is_refused():
    model = Net(shape=(SMALL_ELEMENTS + 1,))
    step = autobatch.train_step(model, exact=True)(model.out_of_memory_unless_checkpointed)
    with pytest.raises(autobatch.AutobatchError, match="Block uses is changed in place"):
        step(torch.randn(1, 4))


def test_so_is_one_that_a_second_backward_pass_would_go_through():
    model = Net()

    @autobatch.custom_step(model, exact=True)
    def step(batch):
        loss, total, *_ = model.out_of_memory_unless_checkpointed(batch)
        loss.backward(retain_graph=True)
        total.backward()

    with pytest.raises(autobatch.AutobatchError, match="Block uses is changed in place"):
        step(torch.randn(1, 4))
