"""What the analysis does about first calls and backward hooks, inside each wrapper."""

import pytest
import torch
import torch.distributed as dist

import autobatch
from tests.checks import assert_within_rounding, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import WRAPPERS, batch_for, build, slow_but_for_plain

VARIANTS = slow_but_for_plain([*WRAPPERS, "ddp-bucket-view", "fsdp1-orig", "fsdp1-frozen", "fsdp2-checkpoint"])


def centre_on_the_first_batch(unit, args):
    if unit.centre is None:
        unit.centre = args[0].mean(0).tolist()
    return args[0] - torch.tensor(unit.centre)


def fill_a_cache(unit, args):
    if unit.centre is None:
        unit.centre = torch.linspace(0, 1, 10)
    return args[0] - unit.centre


def double_the_gradient(unit, args):
    if args[0].requires_grad:
        args[0].register_hook(lambda gradient: 2 * gradient)


def record_the_gradient(unit, args):
    if args[0].requires_grad:
        args[0].register_hook(lambda gradient: (unit.total.add_(gradient.sum(0).square()), None)[1])


EXPECTED = {
    centre_on_the_first_batch: ["chunk", "accumulate", "accumulate"],
    fill_a_cache: ["accumulate"] * 3,
    double_the_gradient: ["accumulate"] * 3,
    record_the_gradient: ["chunk"] * 3,
}


def trained(name, hook, is_guarded):
    model, net, optimizer = build(name)
    net.head.centre, net.head.total, strategies = None, torch.zeros(10), []
    net.head.register_forward_pre_hook(hook)
    step = autobatch.train_step(model, optimizer, exact=True)(lambda batch: model(batch).square().mean())
    for index in range(3):
        batch = batch_for(index, 12 - dist.get_rank())
        if is_guarded:
            with on_rank(0, net.units[0].up, above=4):
                step(batch)
            strategies.append(step.strategy)
        else:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert bool(step.stats.recoveries) == is_guarded
    return [*weights(model), net.head.total], strategies


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("hook", EXPECTED)
def test_the_update_is_the_undisturbed_one(name, hook):
    actual, strategies = trained(name, hook, is_guarded=True)
    assert_within_rounding(actual, trained(name, hook, is_guarded=False)[0])
    assert everyones(strategies)[0] == EXPECTED[hook]
