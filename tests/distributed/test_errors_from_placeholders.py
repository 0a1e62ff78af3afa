"""A rank that has computed with a placeholder's zeros must not take the error that follows for its own."""

from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock
from uuid import uuid4

import pytest
import torch.distributed as dist

import autobatch
from autobatch.distributed.abort import CollectiveLog
from autobatch.distributed.collectives import Collective, default_store
from autobatch.distributed.coordinator import current_coordinator
from autobatch.recovery.failure import Failure
from autobatch.strategies.errors import CannotRecompute, NotExact
from tests.checks import assert_within_rounding, gradients, oom, wait_until, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import batch_for, build, no_sync, train_plainly

SHARDED = ["fsdp1", "fsdp2"]


@contextmanager
def rank_0_fails_before(position):
    """Once, before that collective of an attempt, and not until rank 1 has issued it. Yields the errors met here."""
    key, log, errors = everyones(uuid4().hex)[0], current_coordinator()._log, []
    issue, log_and_issue, failure_of = Collective.issue, CollectiveLog.issue, Failure.of

    def announce(call):
        if log.issued.total() == position:
            default_store().set(key, "")
        return issue(call)

    def fail(self, call):
        if log.issued.total() == position and not errors:
            default_store().wait([key], timedelta(seconds=30))
            raise oom()
        return log_and_issue(self, call)

    def note(error):
        errors.append(type(error))
        return failure_of(error)

    patched = (Collective, "issue", announce) if dist.get_rank() else (CollectiveLog, "issue", fail)
    with mock.patch.object(*patched), mock.patch.object(Failure, "of", note):
        yield errors


def trained_plainly(name):
    model, _, optimizer = build(name)
    return train_plainly(model, optimizer, lambda batch: model(batch).square().mean(), steps=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SHARDED)
def test_checkpointing_is_not_given_up(name):
    plain, _, _ = build(name)
    for index in range(3):
        plain(batch_for(index)).std().backward()
    model, net, _ = build(name)
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch.x).std())
    with on_rank(0, net.head):
        step(SimpleNamespace(x=batch_for(0)))
    # This is the last all-gather, after which no collective stops rank 1 before it recomputes with those weights.
    with no_sync(model), rank_0_fails_before(6) as errors:
        step(SimpleNamespace(x=batch_for(1)))
    assert everyones(errors) == [[type(oom())], [CannotRecompute]]
    assert step.strategy == "checkpoint"
    step(SimpleNamespace(x=batch_for(2)))
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SHARDED)
def test_accumulation_is_not_given_up(name):
    def refuse_zeros(module, _):
        if not module.weight[0].any():
            raise ValueError("these weights are zero")

    model, net, optimizer = build(name)
    step = autobatch.train_step(model, optimizer, micro_batch_size=3)(lambda batch: model(batch).square().mean())
    net.units[0].up.register_forward_pre_hook(refuse_zeros)
    step(batch_for(0))
    with rank_0_fails_before(1) as errors:
        step(batch_for(1))
    assert everyones(errors) == [[type(oom())], [ValueError]]
    assert step.strategy == "accumulate"
    assert_within_rounding(weights(model), trained_plainly(name))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", *SHARDED])
def test_a_late_error_counts_if_no_placeholder_can_have_caused_it(name):
    """Or ranks that all have the same error would need an attempt each to find that out."""
    model, _, optimizer = build(name)
    refusals = []

    @autobatch.train_step(model, optimizer, micro_batch_size=3)
    def step(batch):
        loss = model(batch).square().mean()
        if refusals:
            if dist.get_rank():
                wait_until(lambda: current_coordinator()._log.is_aborted)
            raise refusals.pop()
        return loss

    step(batch_for(0))
    refusals.append(NotExact("it says so"))
    step(batch_for(1))
    assert (refusals, step.stats.recoveries) == ([], 0)
    assert_within_rounding(weights(model), trained_plainly(name))
