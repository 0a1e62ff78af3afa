"""Configurations and the like, whose classes answer to any attribute, refuse to be changed or have no length."""

import weakref
from collections.abc import Mapping
from types import MappingProxyType

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.guard.twins import batch_of, classify, mlp
from tests.workloads import contrastive_loss


def refuse(*_):
    raise NotImplementedError


class Raising(dict):
    __getattr__ = dict.__getitem__


class Answering(dict):
    __getattr__ = dict.get


class Frozen(dict):
    __setitem__ = refuse


class Incomplete(Mapping):
    """As a configuration of OmegaConf with a value that is missing."""

    def __init__(self, **values):
        self._values = values

    def __getitem__(self, name):
        return self._values[name]

    def __iter__(self):
        return iter([*self._values, "missing"])

    def __len__(self):
        return len(self._values) + 1


class Pair(tuple):
    """As an `Irrep` of e3nn."""

    __slots__, __len__ = (), refuse

    def __new__(cls, **values):
        return super().__new__(cls, values.values())

    def __getitem__(self, name):
        return super().__getitem__(["scale", "sizes"].index(name))


def read_only(**values):
    return MappingProxyType(values)


KINDS = Raising, Answering, Frozen, Incomplete, Pair, read_only


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, inputs, config):
        assert type(config) is not dict
        return self.net(inputs) * config["scale"]


@pytest.mark.parametrize("strategy", ["accumulate", "chunk"])
@pytest.mark.parametrize("is_in_batch", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_reaches_a_split_step_as_it_is(kind, is_in_batch, strategy):
    model, config = Scaled(), kind(scale=2.0, sizes=[3, 5])
    loss_fn = contrastive_loss if strategy == "chunk" else nn.CrossEntropyLoss()

    def loss(batch, config=None):
        return loss_fn(model(batch[0], batch[2] if is_in_batch else config), batch[1])

    arguments = [(*batch_of(8), config)] if is_in_batch else [batch_of(8), config]
    loss(*arguments).backward()
    expected, step = gradients(model), autobatch.train_step(model)(loss)
    model.zero_grad()
    with inject_oom(model.net[2], above=4) as fault:
        step(*arguments)
    assert fault.fired
    assert step.strategy == strategy
    assert_within_rounding(gradients(model), expected)


@pytest.mark.parametrize("kind", [Raising, Answering, Frozen])
def test_it_is_split_if_it_is_the_batch(kind):
    model, (inputs, labels) = mlp(), batch_of(8)
    classify(model, (inputs, labels)).backward()
    expected, step = gradients(model), autobatch.train_step(model)(lambda x: classify(model, (x["in"], x["out"])))
    model.zero_grad()
    with inject_oom(model[2], above=4):
        step(kind({"in": inputs, "out": labels}))
    assert step.strategy == "accumulate"
    assert_within_rounding(gradients(model), expected)


@pytest.mark.parametrize("kind", [*KINDS, lambda **_: weakref.proxy(nn.Identity())])
def test_a_module_may_hold_it(kind):
    model = mlp()
    vars(model)["config"] = kind(scale=2.0, sizes=[3, 5])
    assert autobatch.find_batch_size(model, [batch_of(8)]) == 8
    with inject_oom(model[2], above=4):
        (step := autobatch.train_step(model)(lambda batch: classify(model, batch)))(batch_of(8))
    assert step.strategy == "accumulate"


@pytest.mark.parametrize("kind", [Raising, Answering])
def test_a_search_takes_it_as_a_sample(kind):
    model, samples = mlp(), [kind(inputs=torch.ones(5), label=1)] * 8
    loader = torch.utils.data.DataLoader(samples, collate_fn=lambda rows: torch.stack([row.inputs for row in rows]))
    assert autobatch.find_batch_size(model, loader) == 8
