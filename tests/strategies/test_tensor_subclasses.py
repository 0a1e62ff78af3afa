"""Inputs whose class passes on to every result, as MONAI's `MetaTensor` does, and weights with a class of their own."""

import copy

import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from monai.losses import DiceLoss
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    """Its class changes what is computed, so a recomputation must go through it too."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is torch.tanh else result


class Weight(nn.Parameter):
    pass


def network(*middle):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), *copy.deepcopy(middle), nn.Tanh()) for _ in range(3)))


def strategy_for(model, loss, x, **fault):
    loss(plain := copy.deepcopy(model), x).backward()
    step = autobatch.train_step(model, exact=True)(lambda x: loss(model, x))
    with inject_oom(model[0][0], **fault) as injected:
        step(x)
    assert injected.fired
    assert_within_rounding(gradients(model), gradients(plain))
    return step.strategy


LOSSES = {
    "a mean": (lambda model, x: model(x).square().mean(), "accumulate"),
    "a mean of views": (lambda model, x: (model(x)[:, 0] - x.t()[1]).square().mean(), "accumulate"),
    "a deviation": (lambda model, x: model(x).std(), "chunk"),
    "the first rows": (lambda model, x: ((y := model(x))[:8], y[:])[0].square().mean(), "chunk"),
}


@pytest.mark.parametrize("kind", [Tagged, Doubling])
@pytest.mark.parametrize("name", LOSSES)
def test_an_input_gets_the_strategy_of_a_plain_tensor(name, kind):
    loss, strategy = LOSSES[name]
    assert strategy_for(network(), loss, torch.randn(16, 4).as_subclass(kind), above=4) == strategy


@pytest.mark.parametrize("kind", [Tagged, Doubling])
def test_blocks_are_checkpointed(kind):
    model, x = network(nn.BatchNorm1d(4)), torch.randn(16, 4).as_subclass(kind)
    assert strategy_for(model, LOSSES["a mean"][0], x, phase="backward") == "checkpoint"


def test_blocks_are_checkpointed_by_hand():
    model, x = network(), torch.randn(16, 4).as_subclass(Doubling)
    (plain := copy.deepcopy(model))(x).square().mean().backward()
    with autobatch.checkpoint_activations(model):
        model(x).square().mean().backward()
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.parametrize("subclass_of", ["input", "weights"])
def test_code_that_runs_only_for_many_rows_is_seen(subclass_of):
    def loss(model, x):
        y = model(x)
        return (y - y.mean(0) if len(x) > 12 else y).square().mean()

    model, x = network(), torch.randn(16, 4)
    for each in model.parameters() if subclass_of == "weights" else ():
        each.__class__ = Weight
    assert strategy_for(model, loss, x.as_subclass(Tagged) if subclass_of == "input" else x, above=4) == "chunk"


def test_a_branch_that_only_some_micro_batches_take_is_seen():
    def loss(model, x):
        y = model(x)
        return (y.sin() if x.max() > 5 else y.cos()).mean()

    x = torch.randn(16, 4).clamp(max=1)
    x[-1, 0] = 9
    assert strategy_for(network(), loss, x.as_subclass(Doubling), above=4) == "chunk"


def scans(count=12):
    scans = [MetaTensor(torch.randn(1, 8, 8), meta={"name": str(i), "weight": torch.tensor(i)}) for i in range(count)]
    return list_data_collate(scans)


def dice(**options):
    return lambda model, x: DiceLoss(sigmoid=True, **options)(model(x), x > 0)


@pytest.mark.parametrize(
    ("loss", "strategy"),
    [
        (dice(), "accumulate"),
        (dice(batch=True), "chunk"),
        (lambda model, x: dice()(model, x) * x.meta["weight"].float().mean(), "chunk"),
    ],
    ids=["for each row", "over the batch", "by metadata"],
)
def test_training_on_monais_batches(loss, strategy):
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Tanh()) for _ in range(2)))
    assert strategy_for(model, loss, scans(), above=4) == strategy


def test_joined_outputs_have_every_rows_metadata():
    model, x = nn.Conv2d(1, 2, 3), scans()
    step = autobatch.infer_step(model, exact=True)(lambda x: model(x))
    with inject_oom(model, above=4) as fault:
        output = step(x)
    assert (bool(fault.fired), step.strategy, output.meta["name"]) == (True, "accumulate", x.meta["name"])
    assert_within_rounding([output.as_tensor(), output.affine], [model(x).as_tensor().detach(), x.affine])
