"""A `custom_step` that fails on one rank after all have changed their weights."""

import pytest
import torch
import torch.distributed as dist

import autobatch
from tests.checks import assert_within_rounding, logged, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import CONFIGURATIONS, WRAPPERS, batch_for, build, offload_on_cpu, slow_but_for_plain


def two_updates(model, optimizer, batch):
    old = 0
    for _ in range(2):
        (output := model(batch)).sub(old).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        old = output.detach() / 2


def at_moved_weights(model, optimizer, batch):
    for change in (0.1, -0.1):
        model(batch).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(change)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("function", [two_updates, at_moved_weights])
@pytest.mark.parametrize("failing_call", [0, 2])
def test_all_ranks_go_back_to_the_weights_that_they_began_with(name, function, failing_call):
    (model, net, optimizer), (twin, _, twins_optimizer) = build(name), build(name)
    step = autobatch.custom_step(model, optimizer, exact=True)(lambda batch: function(model, optimizer, batch))
    with logged() as log:
        for call in range(4):
            with on_rank(1 if call == failing_call else -1, net.head, phase="backward", after=1) as fault:
                step(batch_for(call))
            function(twin, twins_optimizer, batch_for(call))
            assert any(everyones(fault.fired)) == (call == failing_call)
    assert_within_rounding(weights(model), weights(twin))
    assert (step.stats.inexact_steps, [line for line in log if "no copy" in line]) == (0, [])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", slow_but_for_plain(CONFIGURATIONS))
@offload_on_cpu()
def test_a_plain_step_is_not_taken_to_change_its_weights_by_hand(name):
    model, _, optimizer = build(name)

    @autobatch.custom_step(model, optimizer)
    def step(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for call in range(3):
        step(batch_for(call + dist.get_rank()))
    assert not step._guard._saver._changing_ids


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_an_update_through_a_saved_reference_waits_for_the_other_ranks(name):
    (model, net, optimizer), (twin, _, twins_optimizer) = build(name), build(name)

    def one_update(model, update, batch):
        model(batch).square().mean().backward()
        update()
        model.zero_grad()

    update = optimizer.step
    step = autobatch.custom_step(model, optimizer)(lambda batch: one_update(model, update, batch))
    with on_rank(1, net.stem, phase="backward", after=1) as fault:
        for call in range(3):
            step(batch_for(call))
            one_update(twin, twins_optimizer.step, batch_for(call))
    assert any(everyones(fault.fired))
    assert_within_rounding(weights(model), weights(twin))
