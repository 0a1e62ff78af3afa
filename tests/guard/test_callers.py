"""Steps that are called through other decorators and other steps, and functions whose code runs later."""

import copy
import logging
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, logged
from tests.guard.twins import batch_of, mlp


class Base:
    def __init__(self):
        self.net = mlp()

    @autobatch.infer_step("net")
    def predict(self, inputs, temperature=1.0):
        return self.net(inputs) / temperature


class Wrapped(Base):
    @torch.inference_mode()
    @autobatch.infer_step("net")
    def predict(self, inputs, temperature=1.0):
        return self.net(inputs) / temperature


class Delegating(Base):
    def predict(self, *args, **kwargs):
        return Base.predict(self, *args, **kwargs)


class Patched(Base):
    def predict(self, inputs, temperature=1.0):
        return self.net(inputs) / temperature


Patched.predict = autobatch.infer_step("net")(Patched.predict)


@pytest.mark.parametrize("kind", [Wrapped, Delegating, Patched])
def test_a_method_finds_its_instance_however_it_is_called(kind):
    inputs = batch_of(16)[0]
    for each in (kind(), kind()):
        with inject_oom(each.net[0], above=4) as fault:
            outputs = [each.predict(inputs, 2.0), each.predict(inputs=inputs, temperature=2.0)]
        assert fault.fired
        assert_within_rounding(outputs, [each.net(inputs).detach() / 2] * 2)


def test_an_instance_that_has_only_slots_is_refused():
    @dataclass(slots=True)
    class Slotted:
        net: nn.Module

        @autobatch.infer_step("net")
        def predict(self, inputs):
            return self.net(inputs)

    with pytest.raises(autobatch.InvalidArgumentError, match="Slotted has only slots"):
        Slotted(mlp()).predict(batch_of(4)[0])


@pytest.mark.parametrize("is_method", [False, True])
@pytest.mark.parametrize(("finish", "strategy"), [(torch.tanh, "accumulate"), (lambda x: x - x.mean(0), "chunk")])
def test_a_step_that_calls_another_is_exact_when_both_are_short_of_memory(finish, strategy, is_method):
    class Teacher:
        def __init__(self):
            self.net = mlp()

        def plain(self, inputs):
            return finish(self.net(inputs))

        method = autobatch.infer_step("net")(plain)

    model, teacher, inputs = mlp(), Teacher(), batch_of(24)[0]
    plain, function = copy.deepcopy(model), autobatch.infer_step(teacher.net)(teacher.plain)

    @autobatch.train_step(model)
    def step(batch):
        return F.mse_loss(model(batch), teacher.method(batch) if is_method else function(batch))

    with (
        inject_oom(model[0], above=7) as outer,
        inject_oom(teacher.net[0], above=3) as inner,
        logged(logging.WARNING) as messages,
    ):
        step(inputs)
    F.mse_loss(plain(inputs), teacher.plain(inputs).detach()).backward()
    assert (bool(outer.fired), bool(inner.fired), step.strategy) == (True, True, strategy)
    assert_within_rounding(gradients(model), gradients(plain))
    assert [each for each in messages if not each.startswith("Ran out of memory")] == []


def generator(batch):
    yield batch


async def coroutine(batch):
    return batch


async def asynchronous_generator(batch):
    yield batch


@pytest.mark.parametrize("function", [generator, torch.no_grad()(generator), coroutine, asynchronous_generator])
def test_code_that_runs_after_the_call_is_warned_of_and_not_measured(function):
    with logged() as messages:
        autobatch.infer_step(mlp())(function)
    assert ["neither guards it" in each for each in messages] == [True]
    with pytest.raises(autobatch.InvalidArgumentError, match="runs nothing that could be measured"):
        autobatch.find_batch_size(mlp(), DataLoader(batch_of(8)[0]), step=function, mode="eval")
