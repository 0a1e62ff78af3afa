"""Recomputation keeps no step's graph for longer than it is needed, and drops none that is."""

import copy
import gc
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.strategies.errors import CannotRecompute
from tests.checks import assert_identical, gradients, run_out_unless_checkpointed

STEPS = 6
# How a block keeps a statistic that backward never reaches, and how it reads it again.
PLACES = {
    "attribute": (lambda block, x: setattr(block, "last", x), lambda last: last),
    "tuple": (lambda block, x: setattr(block, "last", (x, 1)), lambda last: last[0]),
    "new list": (lambda block, x: setattr(block, "last", [[x]]), lambda last: last[0][0]),
    "object": (lambda block, x: setattr(block, "last", SimpleNamespace(value=x)), lambda last: last.value),
    "entry": (lambda block, x: vars(block).setdefault("last", {}).update(value=x), lambda last: last["value"]),
    "queue": (lambda block, x: vars(block).setdefault("last", deque(maxlen=1)).append(x), lambda last: last[0]),
}


def keep_after_changing_in_place(block, x):
    getattr(block, "last", []).append(x)
    block.last = [x]


NOT_COPIED = {
    "lock": (lambda block, x: setattr(block, "last", (x, threading.Lock())), lambda last: last[0]),
    "changed too": (keep_after_changing_in_place, sum),
}


class Block(nn.Module):
    def __init__(self, keep=None, read=None):
        super().__init__()
        self.linear, self.keep, self.read = nn.Linear(4, 4), keep, read

    def forward(self, x, cache=None):
        scale = self.read(self.last).detach() if self.read and hasattr(self, "last") else 1
        shares = (self.linear(x) * scale).softmax(-1)
        entropy = -(shares * shares.log()).mean()
        if self.keep:
            self.keep(self, entropy)
        if cache is not None:
            cache.values.append(entropy)
        return x + shares.square(), entropy


class Net(nn.Module):
    def __init__(self, *place):
        super().__init__()
        self.blocks, self.entropies = nn.ModuleList([Block(*place), Block(*place)]), []

    def forward(self, x, cache=None):
        for block in self.blocks:
            x, entropy = block(x, cache)
        self.entropies.append(weakref.ref(entropy))
        return x.square().mean()

    def live_steps(self):
        gc.collect()
        return [step for step, each in enumerate(self.entropies) if each() is not None]


@pytest.fixture(params=["by hand", "strategy"])
def trained_beside_a_plain_copy(request):
    def train(model):
        plain, batches = copy.deepcopy(model), torch.randn(STEPS, 1, 4)

        def step(batch):
            run_out_unless_checkpointed(model)
            model(batch).backward()

        if request.param == "by hand":
            autobatch.checkpoint_activations(model)
        else:
            step = autobatch.custom_step(model, exact=True)(step)
        for batch in batches:
            step(batch)
            plain(batch).backward()
        assert_identical(gradients(model), gradients(plain))
        return model

    return train


@pytest.mark.parametrize("place", PLACES)
def test_a_statistic_that_a_block_keeps_does_not_hold_every_earlier_step(place, trained_beside_a_plain_copy):
    assert trained_beside_a_plain_copy(Net(*PLACES[place])).live_steps() == [STEPS - 1]


def test_nor_does_an_output_that_a_forward_hook_keeps(trained_beside_a_plain_copy):
    model = Net()
    model.blocks[1].register_forward_hook(lambda block, _, output: setattr(block, "last", output))
    assert trained_beside_a_plain_copy(model).live_steps() == [STEPS - 1]


@pytest.mark.parametrize("place", NOT_COPIED)
def test_a_replaced_value_that_cannot_be_copied_is_still_read_as_it_was(place, trained_beside_a_plain_copy):
    trained_beside_a_plain_copy(Net(*NOT_COPIED[place]))


def test_a_cache_that_backward_does_not_reach_is_freed_at_the_next_step():
    model = Net()

    @autobatch.train_step(model)
    def step(batch):
        run_out_unless_checkpointed(model)
        return model(batch, SimpleNamespace(values=[]))

    for batch in torch.randn(STEPS, 1, 4):
        step(batch)
    assert step.strategy == "checkpoint"
    assert model.live_steps() == [len(model.entropies) - 1]


def test_a_search_frees_it_after_each_trial():
    model = Net()
    autobatch.checkpoint_activations(model)
    loader = torch.utils.data.DataLoader(torch.randn(8, 4))
    seen = []

    def loss(batch):
        cache = SimpleNamespace(values=[])
        result = model(batch, cache)
        seen.append(weakref.ref(cache.values[-1]))
        return result

    autobatch.find_batch_size(model, loader, step=loss)
    gc.collect()
    assert seen
    assert not any(each() is not None for each in seen)


def test_losses_may_be_added_up_over_several_calls():
    model, batches, losses = Net(), torch.randn(STEPS, 1, 4), []
    plain = copy.deepcopy(model)

    @autobatch.custom_step(model)
    def step(batch):
        run_out_unless_checkpointed(model)
        losses.append(model(batch))
        if len(losses) == 3:
            sum(losses).backward()
            losses.clear()

    for three in batches.split(3):
        sum(plain(batch) for batch in three).backward()
        for batch in three:
            step(batch)
    assert step.strategy == "checkpoint"
    assert_identical(gradients(model), gradients(plain))


def test_a_graph_lasts_until_the_next_call_and_then_says_why_it_is_gone():
    model, kept = Net(), []

    @autobatch.train_step(model)
    def step(batch):
        run_out_unless_checkpointed(model)
        kept.append(model(batch))
        return model(batch)

    for batch in torch.randn(2, 1, 4):
        step(batch)
    kept[-1].backward()
    with pytest.raises(CannotRecompute, match="Detach what you keep"):
        kept[-2].backward()
