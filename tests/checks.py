"""Comparisons and small helpers that many tests share."""

import copy
import logging
import random
import threading
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import numpy
import torch

from autobatch.distributed import collectives, coordinator


def oom():
    return torch.OutOfMemoryError("CUDA out of memory.")


def run_out_unless_checkpointed(model):
    if "forward" not in vars(model.blocks[0]):
        raise oom()


def wait_until(holds):
    """For what another thread will do. The test's own timeout ends the wait if it never does."""
    while not holds():
        threading.Event().wait(0.001)


@contextmanager
def no_rank_times_out():
    """Make the coordinator's timeouts longer than the test's, so that waiting one out fails the test."""
    day = timedelta(days=1)
    coordinator.current_coordinator().close()
    with mock.patch.object(collectives, "timeout_of", lambda _: day):
        yield
    coordinator.current_coordinator().close()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_within_rounding(actual, expected, share=1e-5):
    """Each tensor is within a share of the largest value in any of them."""
    largest = max(float(tensor.abs().max()) for tensor in expected if tensor is not None and tensor.numel())
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * largest)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def weights(model):
    return [local(parameter).detach().clone() for parameter in model.parameters()]


def gradients(model):
    return [None if p.grad is None else local(p.grad).detach().clone() for p in model.parameters()]


def seed_everything(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def state_of(model, *others):
    """All that a search must leave alone, in a form that `assert_identical` can compare."""
    return {
        "model": copy.deepcopy(dict(model.state_dict())),
        "gradients": gradients(model),
        "modes": [module.training for module in model.modules()],
        "others": [_numbers(copy.deepcopy(other.state_dict())) for other in others],
        "random": [torch.get_rng_state(), hash(random.getstate()), hash(numpy.random.get_state()[1].tobytes())],
        "numpy position": numpy.random.get_state()[2],
    }


def _numbers(state):
    if isinstance(state, dict):
        return {key: _numbers(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [_numbers(value) for value in state]
    return hash(state) if isinstance(state, str) else state


@contextmanager
def logged(level=logging.INFO):
    """The messages that reach the `autobatch` logger. Unlike caplog, it works in a worker process."""
    messages, logger, handler = [], logging.getLogger("autobatch"), logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    before = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def reset_accelerate():
    """Its settings are the whole process's, and a new `Accelerator` would take over those of the last."""
    from accelerate import state

    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
