"""What a user keeps on a DDP or FSDP wrapper, rather than on the module inside it, changes once for each batch."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.distributed.model import is_wrapper_module
from autobatch.state.wrapper_attributes import attributes_of
from tests.checks import assert_within_rounding, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import (
    CONFIGURATIONS,
    WRAPPERS,
    Net,
    Unit,
    batch_for,
    build,
    offload_on_cpu,
    slow_but_for_plain,
    train_plainly,
)


def a_float(model, target):
    target.gain = 1.0

    def loss(batch):
        target.gain *= 0.5
        return model(batch).square().mean() * target.gain

    return loss


def a_private_counter(model, target):
    def loss(batch):
        target._calls = getattr(target, "_calls", 0) + 1
        return model(batch).square().mean() / target._calls

    return loss


def a_list(model, target):
    target.gains = [1.0]

    def loss(batch):
        target.gains.append(target.gains[-1] / 2)
        return model(batch).square().mean() * target.gains[-1]

    return loss


def a_tensor(model, target):
    target.gain = torch.ones(())
    return lambda batch: target.gain.mul_(0.5).clone() * model(batch).square().mean()


def a_buffer(model, target):
    target.register_buffer("gain", torch.ones(()))

    def loss(batch):
        target.gain = target.gain / 2
        return model(batch).square().mean() * target.gain

    return loss


def an_object(model, target):
    target.schedule = SimpleNamespace(gain=1.0)

    def loss(batch):
        target.schedule.gain *= 0.5
        return model(batch).square().mean() * target.schedule.gain

    return loss


def a_hooks_object(model, target):
    schedule = SimpleNamespace(gain=1.0)

    def scale(_, args):
        schedule.gain *= 0.5
        return args[0] * schedule.gain

    target.register_forward_pre_hook(scale)
    return lambda batch: model(batch).square().mean()


def a_hooks_variable(model, target):
    gain = 1.0

    def scale(_, args):
        nonlocal gain
        gain *= 0.5
        return args[0] * gain

    target.register_forward_pre_hook(scale)
    return lambda batch: model(batch).square().mean()


def an_inner_hooks_float(model, target):
    def move(*_):
        target.gain *= 0.5

    target.gain = 1.0
    [each for each in model.modules() if isinstance(each, Unit)][-1].up.register_forward_hook(move)
    return lambda batch: model(batch).square().mean() * target.gain


def a_hook_of_the_steps(model, target):
    def loss(batch):
        handle = target.register_forward_pre_hook(lambda _, args: args[0] * 0.5)
        output = model(batch)
        handle.remove()
        return output.square().mean()

    return loss


HELD = ["a_float", "a_private_counter", "a_list", "a_tensor", "a_buffer", "an_object", "an_inner_hooks_float"]
HELD += ["a_hook_of_the_steps"]
NAMED = ["a_hooks_object", "a_hooks_variable"]  # a search leaves these alone, on any module
PLACES = [*WRAPPERS, "fsdp1 unit"]


def prepared(place, state):
    model, net, optimizer = build(place.split()[0])
    return model, net, optimizer, globals()[state](model, net.units[0] if "unit" in place else model)


def trained_plainly(model, _, optimizer, loss):
    return train_plainly(model, optimizer, loss, rows=12)


def trained_short_of_memory(model, net, optimizer, loss):
    step = autobatch.train_step(model, optimizer, exact=True)(loss)
    with on_rank(0, net.units[1].up, above=4) as fault:
        for index in range(3):
            step(batch_for(index, 12))
    assert everyones(bool(fault.fired)) == [True, False]
    return weights(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("state", HELD + NAMED)
def test_a_step_that_is_short_of_memory(place, state):
    assert_within_rounding(trained_short_of_memory(*prepared(place, state)), trained_plainly(*prepared(place, state)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("state", HELD)
def test_a_search(place, state):
    model, net, optimizer, loss = parts = prepared(place, state)
    with on_rank(0, net.units[1].up, above=4) as fault:
        autobatch.find_batch_size(model, DataLoader(batch_for(0, 8)), step=loss, optimizer=optimizer)
    assert bool(fault.fired) == (dist.get_rank() == 0)
    assert_within_rounding(trained_plainly(*parts), trained_plainly(*prepared(place, state)))


class Annealing(nn.parallel.DistributedDataParallel):
    gain = 1.0

    def forward(self, batch):
        self.gain *= 0.5
        return super().forward(batch) * self.gain


@pytest.mark.ranks(2)
def test_a_subclass_of_the_wrapper():
    def parts():
        torch.manual_seed(0)
        model = Annealing(net := Net())
        return model, net, torch.optim.SGD(model.parameters(), 0.02), lambda batch: model(batch).square().mean()

    assert_within_rounding(trained_short_of_memory(*parts()), trained_plainly(*parts()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("state", NAMED)
def test_a_wrapper_inside_a_block_that_is_recomputed(state):
    def parts():
        model, net, optimizer = build("fsdp1", wraps_layers=True)
        return model, net, optimizer, globals()[state](model, net.units[0].down)

    model, net, optimizer, loss = parts()
    step = autobatch.train_step(model, optimizer, exact=True)(loss)
    with on_rank(0, net.head) as fault:
        for index in range(3):
            step(batch_for(index, 12))
    assert everyones((fault.fired, step.stats.recoveries)) == [(1, 1), (0, 1)]
    assert_within_rounding(weights(model), trained_plainly(*parts()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name", slow_but_for_plain([each for each in CONFIGURATIONS if "fsdp2" not in each and "compiled" not in each])
)
@offload_on_cpu()
def test_none_of_torchs_own_attributes_is_taken_for_the_users(name):
    model, net, optimizer = build(name)
    wrappers = [each for each in model.modules() if is_wrapper_module(each)]
    before = [dict(attributes_of(each)) for each in wrappers]
    trained_short_of_memory(model, net, optimizer, lambda batch: model(batch).square().mean())
    model.state_dict()
    assert wrappers
    assert [dict(attributes_of(each)) for each in wrappers] == before
    assert all(type(table[name]) is bool for table in before for name in table.keys() - vars(nn.Module()).keys())
