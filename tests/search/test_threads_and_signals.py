"""A search beside other threads, and under signals."""

import copy
import functools
import gc
import itertools
import queue
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, TensorDataset

import autobatch
from tests.checks import assert_identical, state_of, weights
from tests.guard.twins import Twins, batch_of, classify, mlp
from tests.search.test_no_trace import Run

LOADER = DataLoader(TensorDataset(*batch_of(512)))


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("wrap", [lambda step: lambda batch: float(step(batch)), functools.partial])
def test_a_decorated_step_is_measured_whole_however_it_is_wrapped(wrap, has_optimizer):
    twins = Twins(limit=16, **({} if has_optimizer else {"optimizer": None}))
    before = state_of(twins.model, twins.step)
    report = autobatch.tune(twins.model, LOADER, step=wrap(twins.step), headroom=0)
    assert report.batch_size == 16
    assert report.breakdown.optimizer_bytes >= (1 if has_optimizer else 2) * report.breakdown.parameters_bytes
    assert_identical(state_of(twins.model, twins.step), before)


def test_an_optimizer_that_steps_in_another_thread_is_left_alone():
    twins, model = Twins(optimizer=torch.optim.Adam), mlp()
    undisturbed = Twins(copy.deepcopy(twins.model), optimizer=torch.optim.Adam)
    requests, replies, steps = queue.SimpleQueue(), queue.SimpleQueue(), []

    def train():
        while requests.get():
            replies.put(twins.plain_step(batch_of(8)))

    def step(batch):
        requests.put(True)
        steps.append(replies.get())
        return classify(model, batch)

    threading.Thread(target=train, daemon=True).start()
    autobatch.find_batch_size(model, LOADER, step=step)
    requests.put(False)
    for _ in steps:
        undisturbed.plain_step(batch_of(8))
    assert len(steps) > 3
    assert_identical(weights(twins.plain), weights(undisturbed.plain))


def test_searches_in_two_threads_take_turns():
    limit, order = resource.getrlimit(resource.RLIMIT_DATA), []
    ready = threading.Barrier(2)

    def search(model):
        def step(batch):
            order.append(threading.get_ident())
            return classify(model, batch)

        ready.wait()
        return autobatch.find_batch_size(model, LOADER, step=step)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(search, [mlp(), mlp()])) == [512, 512]
    assert sum(a != b for a, b in itertools.pairwise(order)) == 1
    assert resource.getrlimit(resource.RLIMIT_DATA) == limit


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("exits", [True, False])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_handler_that_saves_a_checkpoint_sees_the_users_state(number, exits):
    run, saved, calls = Run(2), [], []
    before = run.state()

    def save(*_):
        saved.append(run.state())
        if exits:
            sys.exit(143)

    def step(batch):
        run.step(batch)
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(number)

    with handling(number, save):
        if exits:
            with pytest.raises(SystemExit):
                autobatch.find_batch_size(run.model, run.loader, step=step)
        else:
            assert autobatch.find_batch_size(run.model, run.loader, step=step) == 64
    assert_identical([*saved, run.state()], [before, before])


def process_state():
    hooks = len(optimizers._global_optimizer_pre_hooks)
    settings = resource.getrlimit(resource.RLIMIT_DATA), torch.autograd.backward, signal.getsignal(signal.SIGINT)
    return torch.autograd._profiler_enabled(), torch.is_grad_enabled(), hooks, settings


@pytest.mark.parametrize("stride", [41, pytest.param(7, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_line_of_the_library_leaves_everything_as_it_was(stride):
    run, seen = Run(1), {}
    before, process_before = run.state(), process_state()

    def search(interrupted_line):
        def trace(frame, event, _):
            if "/autobatch/" not in frame.f_code.co_filename or frame.f_code.co_filename.endswith("signals.py"):
                return None
            line = frame.f_code.co_filename, frame.f_lineno
            if event == "line" and interrupted_line is None:
                seen[line] = None
            elif event == "line" and line == interrupted_line:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
            return trace

        sys.settrace(trace)
        try:
            autobatch.tune(run.model, run.loader, step=run.step, max_batch_size=4, scan_seconds=0)
        finally:
            sys.settrace(None)

    search(None)
    seen.clear()
    search(None)
    lines = list(seen)[::stride] + [line for line in seen if line[0].endswith("profiler.py")][:20]
    for line in lines:
        gc.collect()  # the last traceback shares the gradients, and the search would then skip the lines that free them
        with pytest.raises(KeyboardInterrupt):
            search(line)
        assert process_state() == process_before, line
        assert_identical(run.state(), before)
    assert len(lines) > 30


@pytest.mark.parametrize("name", ["_disable_profiler", "_prepare_profiler", "_enable_profiler"])
def test_ctrl_c_while_the_profiler_is_emptied_leaves_it_off(name):
    model, function, steps = torch.nn.Linear(4, 4), getattr(torch.autograd, name), []
    loader, before = torch.utils.data.DataLoader(torch.ones(4, 4)), process_state()

    def interrupted(*args):
        result = function(*args)
        if steps:
            signal.raise_signal(signal.SIGINT)
        return result

    with mock.patch.object(torch.autograd, name, interrupted), pytest.raises(KeyboardInterrupt):
        autobatch.tune(model, loader, step=lambda x: steps.append(x) or model(x).sum())
    assert (len(steps), process_state()) == (1, before)
    assert autobatch.find_batch_size(model, loader) == 4
