"""Dataclasses and dictionaries that lead back to themselves, as a tree's nodes do if they know their parents."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import autobatch
from autobatch.data.structure import children
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, weights
from tests.guard.twins import Twins, batch_of, classify, mlp


@dataclass(eq=False)
class Node:
    features: torch.Tensor
    links: list

    def __getitem__(self, name):
        return getattr(self, name)

    def __setitem__(self, name, value):
        setattr(self, name, value)


each_kind = pytest.mark.parametrize("kind", [Node, dict, UserDict])


def tree(kind, features, leaves=2):
    root = kind(features=features, links=[])
    root["links"] += [kind(features=features * index, links=[root]) for index in range(leaves)]
    return root


def trees(kind, rows, seed=0):
    inputs, labels = batch_of(rows, seed)
    return [tree(kind, row.clone()) for row in inputs], labels


def pooled(roots):
    return torch.stack([root["features"] + sum(leaf["features"] for leaf in root["links"]) for root in roots])


@each_kind
@pytest.mark.parametrize("length", [1, 2, 3000])
def test_a_ring_of_any_length_is_not_entered(kind, length):
    ring = [kind(features=None, links=[]) for _ in range(length)]
    for index, node in enumerate(ring):
        node["links"].append((ring[index - 1],))
    assert children(ring[0]) is None
    assert children(kind(features=None, links=ring)) is not None


@each_kind
def test_a_node_that_is_held_twice_is_entered(kind):
    shared = kind(features=None, links=[])
    assert children(kind(features=shared, links=[shared, shared])).keys() == {"features", "links"}


@each_kind
@pytest.mark.parametrize("leaves", [2, 300])
def test_a_step_on_a_list_of_trees_recovers(kind, leaves):
    model, (inputs, labels) = mlp(), batch_of(8)
    batch = [tree(kind, row / leaves**2, leaves) for row in inputs], labels

    def loss(batch):
        assert all(leaf["links"][0] is root for root in batch[0] for leaf in root["links"])
        return classify(model, (pooled(batch[0]), batch[1]))

    loss(batch).backward()
    expected, step = gradients(model), autobatch.train_step(model, exact=True)(loss)
    model.zero_grad()
    with inject_oom(model[2], above=4) as fault:
        step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), expected)


@each_kind
def test_a_further_argument_may_be_one(kind):
    model, taxonomy = mlp(), tree(kind, torch.rand(3))

    def loss(batch, taxonomy):
        return F.cross_entropy(model(batch[0]) + taxonomy["features"], batch[1])

    loss(batch_of(8), taxonomy).backward()
    expected, step = gradients(model), autobatch.train_step(model)(loss)
    model.zero_grad()
    with inject_oom(model[2], above=4) as fault:
        step(batch_of(8), taxonomy)
    assert fault.fired
    assert step.strategy == "accumulate"
    assert_within_rounding(gradients(model), expected)


@each_kind
@pytest.mark.parametrize("failing_step", [0, 2])
def test_what_a_failed_attempt_stored_in_the_nodes_is_undone(kind, failing_step):
    def loss(model, batch):
        for root in batch[0]:
            root["features"] = root["features"] * 2
        return classify(model, (pooled(batch[0]), batch[1]))

    twins = Twins(loss=loss, exact=True)
    for index in range(4):
        with inject_oom(twins.model[2], above=4 if index == failing_step else 8) as fault:
            twins.step(trees(kind, 8, index))
        assert bool(fault.fired) == (index == failing_step)
        twins.plain_step(trees(kind, 8, index))
    assert_within_rounding(weights(twins.model), weights(twins.plain))


@each_kind
def test_a_change_in_place_is_not_made_twice(kind):
    model, batch = mlp(), tree(kind, torch.ones(500, 5))
    step = autobatch.train_step(model)(lambda root: model(root["features"].mul_(2)).mean())
    with inject_oom(model[2], times=1), pytest.raises(autobatch.AutobatchError, match="in place"):
        step(batch)


@each_kind
def test_a_step_may_return_them(kind):
    model, (inputs, _) = mlp(), batch_of(8)
    step = autobatch.infer_step(model)(lambda rows: [tree(kind, scores) for scores in model(rows)])
    with inject_oom(model[2], above=4) as fault:
        roots = step(inputs)
    assert fault.fired
    torch.testing.assert_close(pooled(roots), 2 * model(inputs))


@each_kind
def test_a_search_takes_them_as_samples(kind):
    class Pooling(nn.Sequential):
        def forward(self, roots):
            return super().forward(pooled(roots))

    model, loader = Pooling(mlp()), DataLoader(trees(kind, 16)[0], collate_fn=list)
    with inject_oom(model[0][2], above=4) as fault:
        assert autobatch.find_batch_size(model, loader, step=lambda roots: model(roots).mean(), headroom=0) == 4
    assert fault.fired


@each_kind
def test_the_last_of_many_children_is_not_entered(kind):
    assert children(tree(kind, 0, leaves=1000)["links"][-1]) is None


@each_kind
def test_a_long_list_of_them_is_passed_as_it_is(kind):
    model, (roots, _) = mlp(), trees(kind, 300)
    step = autobatch.infer_step(model)(lambda batch: [root["links"][0]["links"][0] is root for root in batch])
    assert step(roots) == [True] * 300


def test_a_change_in_place_is_seen_among_many_numbers():
    model, batch = mlp(), {"id": 0, **tree(dict, torch.ones(500, 5)), **dict.fromkeys("abcdefgh", 0)}
    batch["links"].append(batch)
    step = autobatch.train_step(model)(lambda root: model(root["features"].mul_(2)).mean())
    with inject_oom(model[2], times=1), pytest.raises(autobatch.AutobatchError, match="in place"):
        step(batch)
