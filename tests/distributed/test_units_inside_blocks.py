"""Recomputing blocks that hold FSDP units, as they do when a model is wrapped by size."""

from types import SimpleNamespace

import pytest

import autobatch
from tests.checks import assert_within_rounding, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import (
    CONFIGURATIONS,
    batch_for,
    build,
    offload_on_cpu,
    slow_but_for_plain,
    train_plainly,
)

SHARDED = [name for name in CONFIGURATIONS if "fsdp" in name and not name.endswith(("nested", "compiled"))]


def trained_plainly(name):
    model, _, optimizer = build(name, wraps_layers=True)
    return train_plainly(model, optimizer, lambda batch: model(batch).std())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", slow_but_for_plain(SHARDED))
@offload_on_cpu()
def test_the_guard_checkpoints_them(name):
    model, net, optimizer = build(name, wraps_layers=True)
    step, strategies = autobatch.train_step(model, optimizer, exact=True)(lambda batch: model(batch.x).std()), []
    with on_rank(0, net.head) as fault:
        for index in range(3):
            step(SimpleNamespace(x=batch_for(index)))
            strategies.append(step.strategy)
    assert everyones((fault.fired, strategies[0])) == [(1, "checkpoint"), (0, "checkpoint")]
    assert_within_rounding(weights(model), trained_plainly(name))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", slow_but_for_plain(SHARDED))
@offload_on_cpu()
def test_checkpoint_activations(name):
    model, net, optimizer = build(name, wraps_layers=True)
    calls = []
    net.units[0].up.register_forward_pre_hook(lambda *_: calls.append(None))
    with autobatch.checkpoint_activations(model):
        actual = train_plainly(model, optimizer, lambda batch: model(batch).std())
    assert len(calls) >= 6
    assert_within_rounding(actual, trained_plainly(name))
