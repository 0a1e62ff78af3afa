"""A recomputed block sees what it names outside itself as it was, and changes it once."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.state.reachable import MOST_ITEMS
from tests.checks import assert_identical, gradients, run_out_unless_checkpointed

SHARED, LAYER = {}, 0


def remember(value):
    SHARED["terms"].append(value)
    return len(SHARED["terms"]) % 5 + 1


class Block(nn.Module):
    def __init__(self, kind, context):
        super().__init__()
        self.linear, self.kind, self.context = nn.Linear(4, 4), kind, context

    def forward(self, x):
        hidden = self.linear(x).tanh()
        return (x + hidden * torch.as_tensor(self.scale(hidden))).tanh()

    def scale(self, hidden):
        if self.kind == "global tensor":
            SHARED["total"] += hidden.square().mean()
            return SHARED["total"].detach().clone()
        if self.kind in ("global list", "long list", "list that grows long"):
            return remember(hidden.square().mean())
        if self.kind == "generator":
            return SHARED["generator"].random()
        return {"global name": LAYER, "held object": self.context.layer}.get(self.kind, 1)


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, module, args, output):
        self.calls += 1
        return output * self.calls


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.context, self.counter, self.layer, self.seen, calls = SimpleNamespace(), Counter(), 0, [], 0
        self.blocks = nn.ModuleList([Block(kind, self.context) for _ in range(3)])

        def count(module, args, output):
            nonlocal calls
            calls += 1
            return output * (calls % 3 + 1)

        hooks = {"closure": count, "hook object": self.counter, "hook method": self.collect}
        for block in self.blocks if kind in hooks else ():
            block.linear.register_forward_hook(hooks[kind])

    def collect(self, module, args, output):
        self.seen.append(output.detach())
        return output * self.layer

    def forward(self, x):
        global LAYER
        for LAYER, block in enumerate(self.blocks, 1):
            self.context.layer = self.layer = LAYER
            x = block(x)
        return x.square().mean() + SHARED["total"] + sum(SHARED["terms"])


KINDS = ["global tensor", "global list", "long list", "list that grows long", "global name", "generator"]
KINDS += ["held object", "closure", "hook object", "hook method"]


def trained(kind, *, is_guarded):
    torch.manual_seed(0)
    model, batch = Net(kind), torch.randn(1, 4)
    length = {"long list": MOST_ITEMS + 1, "list that grows long": MOST_ITEMS - 1}.get(kind, 0)

    def loss(batch):
        if is_guarded:
            run_out_unless_checkpointed(model)
        SHARED.update(terms=[torch.zeros(())] * length, total=torch.zeros(()), generator=random.Random(0))
        return model(batch)

    if is_guarded:
        step = autobatch.train_step(model, exact=True)(loss)
        step(batch)
        assert step.strategy == "checkpoint"
    else:
        loss(batch).backward()
    state = SHARED["terms"], SHARED["total"], SHARED["generator"].random(), LAYER, model.counter.calls, model.seen
    return gradients(model), state


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_and_the_state_are_those_of_a_plain_step(kind):
    expected_gradients, expected_state = trained(kind, is_guarded=False)
    found_gradients, found_state = trained(kind, is_guarded=True)
    assert_identical(found_gradients, expected_gradients)
    torch.testing.assert_close(found_state, expected_state, rtol=0, atol=0)


@pytest.mark.parametrize(("is_changed", "strategy"), [(False, "accumulate"), (True, "chunk")])
def test_a_set_is_compared_in_any_order(is_changed, strategy):
    def loss(batch):
        if is_changed:
            model.layers.add(100 + len(model.layers))
        return model(batch).square().mean()

    model = nn.Sequential(Block("plain", SimpleNamespace(layer=0)))
    model.layers = layers = set(range(20))
    for layer in layers - {1, 8}:
        layers.remove(layer)
    assert list(layers) != list(layers.copy())
    step = autobatch.train_step(model, micro_batch_size=2)(loss)
    step(torch.randn(8, 4))
    assert (step.strategy, model.layers) == (strategy, {1, 8, 102} if is_changed else {1, 8})
