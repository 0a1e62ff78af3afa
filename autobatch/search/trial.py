"""Running one batch size from the user's own state, and going back to that state."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from autobatch.data.sources import Source
from autobatch.data.structure import tensors_in
from autobatch.memory.device import MOST_STEPS, DeviceMemory, Usage
from autobatch.memory.storages import bytes_of, local_bytes
from autobatch.parallel.model import WrappedModel
from autobatch.recovery.cleanup import clean_up
from autobatch.recovery.compilation import CompilationWatch, garbage_kept, uncompiled
from autobatch.recovery.optimizers import state_of
from autobatch.recovery.snapshot import Snapshot
from autobatch.search.controller import Request
from autobatch.search.observers import GradientCensus, modules_labelled
from autobatch.search.workload import Workload


@dataclass
class Measurement:
    request: Request
    # The first step only makes the optimizer's state. Where it is known to leave nothing else, it may be this small.
    first_step_size: int | None = None
    is_repeat: bool = False  # of a size that has been compiled
    set_aside_bytes: int = 0
    timed_steps: int = 0
    # Ranks whose collectives are real must take the same number of steps, so they pool their wishes for another.
    on_any_rank: Callable[[bool], bool] = bool
    has_compiled: bool = False
    garbage_bytes: int = 0  # what compiling left for the collector, where the device can tell
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)
    allocator_retries: int = 0

    def repeat(self) -> Measurement:
        """With the graphs at hand, but without the room that garbage will take whenever training compiles them."""
        return Measurement(
            self.request, is_repeat=True, set_aside_bytes=self.garbage_bytes, on_any_rank=self.on_any_rank
        )


class TrialRunner:
    def __init__(
        self, model: WrappedModel, memory: DeviceMemory, workload: Workload, source: Source, snapshot: Snapshot
    ) -> None:
        self.model, self.memory, self.workload, self.source, self.snapshot = model, memory, workload, source, snapshot
        self.census = GradientCensus(model)
        self.optimizer_bytes: int | None = None
        self.sample_bytes = 0.0
        self._remedy: Callable[[], AbstractContextManager[object]] = nullcontext
        self._compiled_sizes: set[int] = set()

    def with_remedy(self, remedy: Callable[[], AbstractContextManager[object]]) -> TrialRunner:
        self.keep_only_graphs_for(0)
        runner = copy.copy(self)
        runner._remedy = remedy
        return runner

    def run(self, measurement: Measurement, budget_bytes: int | None) -> None:
        """Fills in the measurement, also when the trial raises. Follow it with `rewind`."""
        batch_size, is_probe = measurement.request
        compilation, began = CompilationWatch(), time.perf_counter()
        if not is_probe:
            self.keep_only_graphs_for(batch_size)
        try:
            with ExitStack() as stack:
                stack.enter_context(uncompiled() if is_probe else compilation)
                stack.enter_context(garbage_kept())
                stack.enter_context(self._remedy())
                stack.enter_context(self.memory.capped(budget_bytes))
                if is_probe and self.workload.is_training:
                    stack.enter_context(modules_labelled(self.model.module, self.memory))
                    stack.enter_context(self.census.taking())
                with self.memory.measure(trace=is_probe) as measurement.usage:
                    batch = self._steps(measurement)
                self._time(measurement, batch)
            if compilation.has_compiled:
                measurement.garbage_bytes = self.memory.collect_garbage()
        finally:
            measurement.seconds = time.perf_counter() - began
            measurement.has_compiled = compilation.has_compiled
            if compilation.has_compiled:
                self._compiled_sizes.add(batch_size)

    def keep_only_graphs_for(self, batch_size: int) -> None:
        """Graphs of other sizes count against torch's recompile limit, and would make later ones dynamic."""
        if self._compiled_sizes - {batch_size}:
            torch.compiler.reset()
            self._compiled_sizes.clear()

    def _steps(self, measurement: Measurement) -> Any:
        (batch_size, is_probe), first_step_size = measurement.request, measurement.first_step_size
        if self.memory.device.type == "cpu" and self.model.wrappers:
            self.model.reset()  # allocates DDP's buckets, which no census of tensors can see, inside the measurement
        self.workload.begin()
        if first_step_size is not None:
            with uncompiled():
                self.workload.run(self._draw(first_step_size))
        batch = self._draw(batch_size)
        # The second step runs beside the state that the first made. A forecast can add that up; fragmentation cannot.
        if self.memory.fragments or (not is_probe and first_step_size is None):
            self.workload.run(batch)
        # The next step may go differently, until one compiles nothing and leaves the allocator's cache as it found it.
        for _ in range(1 if is_probe else MOST_STEPS - 1):
            allocations, compilation = self.memory.device_allocations(), CompilationWatch()
            batch = self._draw(batch_size)  # while the last is still held, as in a loop
            with compilation:
                self.workload.run(batch)
            if not measurement.on_any_rank(compilation.has_compiled or self.memory.device_allocations() != allocations):
                break
        self.sample_bytes = local_bytes(tensors_in(batch), torch.device("cpu")) / batch_size
        optimizers = (*self.snapshot.optimizers, *self.workload.own_optimizers)
        self.optimizer_bytes = bytes_of(state_of(optimizers), self.memory.device)
        for parameter in self.snapshot.parameters():
            parameter.grad = None
        return None if is_probe else batch  # a forecast would take a batch that outlives the step for lasting state

    def _time(self, measurement: Measurement, batch: Any) -> None:
        """The steps before have warmed everything up. Loading is left out, since workers hide it."""
        retries = self.memory.allocator_retries()
        for _ in range(measurement.timed_steps):
            began = time.perf_counter()
            self.workload.run(batch)
            self.memory.synchronize()
            measurement.step_seconds.append(time.perf_counter() - began)
        measurement.allocator_retries = self.memory.allocator_retries() - retries

    def _draw(self, batch_size: int) -> object:
        with self.memory.loading():
            return self.source.draw(batch_size)

    def rewind(self, *, after_failure: bool) -> None:
        self.workload.own_optimizers = []
        if after_failure:
            clean_up(self.model, self.snapshot.parameters(), self.memory)
        else:
            self.model.reset()
        self.snapshot.restore()
        self.memory.rewind()
