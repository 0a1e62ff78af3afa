"""A step that copies its model while blocks of it are chunked or checkpointed."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import autobatch
from autobatch.strategies.forwards import replaced_forward
from tests.checks import assert_identical, assert_within_rounding, gradients, oom
from tests.distributed.wrapping import Unit


def replica(module):
    """Shares all attributes but the weights, as the copies of `nn.DataParallel` and of meta-learning libraries do."""
    clone = copy.copy(module)
    clone._parameters = {name: nn.Parameter(each.detach().clone()) for name, each in module._parameters.items()}
    clone._modules = {name: replica(each) for name, each in module._modules.items()}
    return clone


COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda model: pickle.loads(pickle.dumps(model)), "replica": replica}


def network():
    torch.manual_seed(0)
    return nn.Sequential(Unit(4), Unit(4), Unit(4))


def short_of_memory(model, strategy):
    """Fails until that strategy is in force. A hook would do so too, but would be copied with the model."""
    if "forward" not in vars(model if strategy == "chunk" else model[0]) or (
        strategy == "checkpoint" and "forward" in vars(model)
    ):
        raise oom()


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("strategy", ["chunk", "checkpoint"])
def test_a_copy_that_the_step_trains_gets_its_own_gradients(copier, strategy):
    def adapt(model, batch):
        target = model(batch).detach().roll(1, 0)
        inner = COPIERS[copier](model)
        (inner(batch) - target).square().mean().backward()
        for parameter, own in zip(model.parameters(), inner.parameters(), strict=True):
            parameter.grad = own.grad

    model, plain, batch = network(), network(), torch.randn(8, 4)

    @autobatch.custom_step(model, exact=True)
    def step(batch):
        if len(batch) > 4:
            short_of_memory(model, strategy)
        adapt(model, batch)

    step(batch)
    adapt(plain, batch)
    assert step.strategy == strategy
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.parametrize("copier", ["deepcopy", "replica"])
@pytest.mark.parametrize("strategy", ["chunk", "checkpoint"])
def test_a_snapshot_does_not_follow_the_model_afterwards(copier, strategy):
    model, batch, snapshots = network(), torch.randn(8, 4), []

    @autobatch.train_step(model, torch.optim.SGD(model.parameters(), 0.5), exact=True)
    def step(batch):
        if len(batch) > 4:
            short_of_memory(model, strategy)
        snapshots.append(COPIERS[copier](model))
        return model(batch).std(0).sum()

    step(batch)
    assert step.strategy == strategy
    assert_identical(snapshots[-1](batch), network()(batch))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_of_a_model_that_the_user_checkpoints(copier):
    model, plain, batch = network(), network(), torch.randn(8, 4)
    with autobatch.checkpoint_activations(model), replaced_forward(model[0], model[0].forward):
        (clone := COPIERS[copier](model))(batch).sum().backward()
    plain(batch).sum().backward()
    assert_identical(gradients(clone), gradients(plain))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_keeps_a_forward_that_the_module_was_given(copier):
    model = nn.Linear(4, 4)
    model.forward = torch.neg
    with replaced_forward(model, torch.exp):
        clone = COPIERS[copier](model)
        assert model(torch.zeros(())) == 1
    assert (clone(torch.ones(())), model.forward) == (-1, torch.neg)


def test_a_deep_copy_is_left_as_it_would_have_been():
    model = nn.Linear(4, 4)
    signature = inspect.signature(model.forward)
    with replaced_forward(model, torch.exp), replaced_forward(model, torch.neg):
        clone = copy.deepcopy(model)
        assert (inspect.signature(model.forward), model.forward.__func__) == (signature, nn.Linear.forward)
    assert vars(clone).keys() == vars(nn.Linear(4, 4)).keys()


def test_a_copy_of_another_class_runs_that_classs_forward():
    class Negated(nn.Module):
        def forward(self, inputs):
            return -inputs

    model, clone = nn.Linear(4, 4), Negated()
    with replaced_forward(model, torch.exp):
        vars(clone).update(vars(model))
        assert_identical(clone(torch.ones(4)), -torch.ones(4))
