"""Byte-exact traces of the CPU allocator, read through the profiler's private names, which `is_busy` checks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autobatch.memory.forecast import BETWEEN_OPERATORS, Event, Trace
from autobatch.torch_internals import require

LOADING, UPDATE, OWNER = "autobatch::loading", "autobatch::update", "autobatch::module:"
_ALLOCATION, _CPU = "[memory]", torch.device("cpu")


def is_busy() -> bool:
    """Whether the user is profiling. A second profiler would end their recording."""
    require(torch.autograd, "_profiler_enabled _prepare_profiler _enable_profiler _disable_profiler")
    require(torch.autograd, "_enable_record_function")
    require(torch._C, "_profiler.RecordScope _profiler._ExtraFields_TorchOp")
    return bool(torch.autograd._profiler_enabled())


@contextmanager
def recording(trace: Trace, *, name_operators: bool) -> Iterator[Callable[[], None]]:
    """Add the enclosed work's allocations to `trace`. Naming the operators doubles the cost.

    It gives a function that empties the profiler, which takes 2 KiB for each event. Call it only between operators.
    """
    live: dict[int, int] = {}

    def restart() -> None:
        _stop(trace, live)
        _start(name_operators)

    _start(name_operators)
    try:
        yield restart
    except BaseException:
        if is_busy():  # the error may have come in the middle of a restart
            _stop(trace, live)
        raise
    _stop(trace, live)


def _start(name_operators: bool) -> None:
    config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
    activities = {torch.profiler.ProfilerActivity.CPU}
    scopes = set() if name_operators else {torch._C._profiler.RecordScope.USER_SCOPE}
    with _quiet():
        torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, scopes)  # type: ignore[call-arg]


def _stop(trace: Trace, live: dict[int, int]) -> None:
    result = torch.autograd._disable_profiler()
    roots = sorted(result.experimental_event_tree(), key=lambda event: event.start_time_ns)
    _read(roots, trace, live, BETWEEN_OPERATORS)


@contextmanager
def as_one_operator(name: str) -> Iterator[None]:
    """Record the enclosed allocations but not the operators, of which an update runs dozens for each parameter."""
    with torch.autograd.profiler.record_function(name):
        try:
            torch.autograd._enable_record_function(False)
            yield
        finally:
            torch.autograd._enable_record_function(True)


@contextmanager
def _quiet() -> Iterator[None]:
    """The profiler logs each start and stop to stderr, unless told otherwise when it first starts."""
    name = "KINETO_LOG_LEVEL"
    was_set = name in os.environ
    os.environ.setdefault(name, "6")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[name]


def _read(events: Iterable[Any], trace: Trace, live: dict[int, int], operator: int, owner: str | None = None) -> None:
    for event in events:
        if (name := event.name) == _ALLOCATION:  # reading its tag takes more than twice as long
            fields = event.extra_fields
            if fields.device != _CPU:
                continue
            address, nbytes = fields.ptr, fields.alloc_size
            if nbytes > 0:
                live[address] = nbytes
                trace.events.append(Event(operator, address, nbytes))
            elif address in live:  # the profiler also reports stale sizes, left from earlier recordings
                trace.events.append(Event(operator, address, -live.pop(address)))
        elif operator != BETWEEN_OPERATORS:
            _read(event.children, trace, live, operator)
        elif _is_operator(event):
            if owner is not None:
                trace.owners[len(trace.operators)] = owner
            trace.operators.append(name)
            _read(event.children, trace, live, len(trace.operators) - 1)
        else:
            _read(event.children, trace, live, operator, name.removeprefix(OWNER) if name.startswith(OWNER) else owner)


def _is_operator(event: Any) -> bool:
    """Annotations, such as the one that DDP puts around a whole forward pass, are too coarse to line traces up."""
    fields = event.extra_fields
    return isinstance(fields, torch._C._profiler._ExtraFields_TorchOp) and (
        fields.scope != torch._C._profiler.RecordScope.USER_SCOPE or event.name in (LOADING, UPDATE)
    )
