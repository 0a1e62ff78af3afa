import copy
import gc
import weakref
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.distributed.coordinator import ALONE
from autobatch.distributed.model import WrappedModel
from autobatch.recovery.attempt import run_attempt
from autobatch.recovery.failure import Failure
from autobatch.state.inventory import Inventory
from autobatch.state.saved import SavedState
from tests.checks import logged, oom
from tests.recovery import messages


def each(errors):
    return pytest.mark.parametrize("error", errors, ids=lambda error: str(error)[:40])


def search_raising(error, above):
    model, sizes = nn.Linear(2, 2), []

    def step(batch):
        sizes.append(len(batch))
        if len(batch) > above:
            raise copy.copy(error)
        return model(batch).sum()

    return lambda: autobatch.tune(model, DataLoader(torch.ones(6, 2)), step=step, headroom=0), sizes


@each(messages.OUT_OF_MEMORY + messages.SIZE_LIMIT)
def test_a_smaller_batch_would_help(error):
    assert autobatch.is_oom(error)


@each(messages.MAYBE_MEMORY + messages.DEVICE_LOST + messages.SOMETHING_ELSE)
def test_a_smaller_batch_is_not_known_to_help(error):
    assert not autobatch.is_oom(error)


@each(messages.MAYBE_MEMORY + messages.SIZE_LIMIT)
def test_is_an_upper_bound_once_a_smaller_size_has_passed(error):
    search, _ = search_raising(error, above=4)
    report = search()
    assert report.batch_size == 4
    assert report.limited_by == ("kernel_limit" if error in messages.SIZE_LIMIT else "out_of_memory")


@pytest.mark.parametrize("error", messages.MAYBE_MEMORY)
def test_a_doubtful_error_at_every_size_is_raised_as_it_is(error):
    search, sizes = search_raising(error, above=0)
    with pytest.raises(RuntimeError) as raised:
        search()
    assert (type(raised.value), str(raised.value)) == (type(error), str(error))
    assert sizes[-1] == 1


def test_a_lost_device_is_never_retried_and_the_last_good_size_is_logged():
    search, sizes = search_raising(messages.DEVICE_LOST[0], above=4)
    with logged() as log, pytest.raises(RuntimeError, match="illegal memory access"):
        search()
    assert sizes == [2, 3, 5]
    assert "The largest that ran was 3" in log[-1]


def test_real_allocation_failures():
    for allocate in (lambda: torch.empty(2**55), lambda: numpy.empty(2**55), lambda: bytearray(2**55)):
        with pytest.raises((RuntimeError, MemoryError)) as raised:
            allocate()
        assert autobatch.is_oom(raised.value)


def test_an_error_inside_the_compiler():
    def backend(graph, inputs):
        raise oom()

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as raised:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert autobatch.is_oom(raised.value)


def test_a_cause_counts_but_a_context_does_not():
    wrapper, bug = RuntimeError("the step failed"), KeyError("in the handler")
    wrapper.__cause__ = bug.__context__ = oom()
    assert autobatch.is_oom(wrapper)
    assert not autobatch.is_oom(bug)


def test_giving_up_is_not_an_error_to_retry():
    assert not autobatch.is_oom(autobatch.UpdateInterruptedError("CUDA out of memory."))


def test_users_can_add_a_rule():
    error = OSError("NPU arena is full")
    with autobatch.register_oom_pattern("arena is full"):
        assert autobatch.is_oom(error)
    assert not autobatch.is_oom(error)
    with pytest.raises(autobatch.InvalidArgumentError, match="regular expression"):
        autobatch.register_oom_pattern("(")


def test_reads_the_figures_in_a_message():
    failure = Failure.of(messages.OUT_OF_MEMORY[1])
    assert (failure.requested_bytes, failure.allocated_bytes) == (2**30, int(14.25 * 2**30))
    assert (failure.total_bytes, failure.free_bytes) == (int(15.9 * 2**30), int(991.56 * 2**20))


def test_the_failed_attempts_tensors_are_gone_before_recovery_without_a_collection():
    references, alive, kept = [], [], oom()

    def attempt():
        activation = torch.ones(4)
        references.append(weakref.ref(activation))
        if len(references) == 1:
            raise kept

    gc.disable()
    try:
        with mock.patch("gc.collect", lambda _: alive.append(references[0]())):
            state = SavedState(Inventory(WrappedModel(torch.nn.Identity()), []))
            assert isinstance(run_attempt(attempt, state, ALONE, autobatch.is_oom), Failure)
    finally:
        gc.enable()
    assert alive == [None]
