"""Running one batch size from the user's own state, and going back to that state."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler

from autobatch.data.micro_batches import Batch
from autobatch.data.sources import Source
from autobatch.data.structure import tensors_in
from autobatch.distributed.coordinator import ALONE, Coordinator
from autobatch.errors import AutobatchError, UpdateInterruptedError
from autobatch.memory.device import MOST_STEPS, Usage
from autobatch.memory.storages import bytes_of, clear_gradients, local_bytes
from autobatch.patching import patched
from autobatch.recovery.attempt import run_attempt
from autobatch.recovery.compilation import CompilationWatch, uncompiled
from autobatch.recovery.failure import Failure
from autobatch.recovery.oom import Cause, cause_of, is_oom
from autobatch.report import Trial
from autobatch.search.controller import Request
from autobatch.search.observers import IdleGradients, OutputSize, modules_labelled
from autobatch.search.session import Session
from autobatch.state.optimizers import plain_optimizer, state_of
from autobatch.state.rng import Restore
from autobatch.step.base import TrialRun, current_trial
from autobatch.step.undecorated import UndecoratedStep
from autobatch.strategies.recompute import Checkpoints
from autobatch.units import format_bytes

logger = logging.getLogger("autobatch")
_DRAWING = {f"aten::{name}" for name in ("rand", "randint", "randperm", "multinomial", "uniform_", "random_")}


@dataclass
class Measurement:
    """One trial: first how to run it, then what it showed."""

    request: Request
    allowed_bytes: int | None = None
    # The first step only makes the optimizer's state. Where it is known to leave nothing else, it may be this small.
    first_step_size: int | None = None
    is_repeat: bool = False  # of a size that has been compiled
    timed_steps: int = 0
    failure: Failure | None = None
    usage: Usage = field(default_factory=Usage)
    has_compiled: bool = False
    garbage_bytes: int = 0  # what compiling left for the collector, where the device can tell
    seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)
    allocator_retries: int = 0
    generators_after: Restore | None = None  # of a probe that drew random numbers which may decide a shape

    @property
    def fits(self) -> bool:
        return self.failure is None and (
            self.allowed_bytes is None or (self.usage.peak_bytes or 0) <= self.allowed_bytes
        )

    def as_trial(self) -> Trial:
        (batch_size, is_probe), error = self.request, self.failure.message if self.failure else None
        figures: dict[str, Any] = {"fits": self.fits, "peak_bytes": self.usage.peak_bytes, "seconds": self.seconds}
        return Trial(batch_size=batch_size, is_probe=is_probe, error=error, **figures)


class TrialRunner:
    """Runs trials of a step, and keeps their measurements."""

    def __init__(self, session: Session, step: UndecoratedStep, source: Source, smallest_batch_size: int) -> None:
        self.step, self.source, self.model, self.memory = step, source, step.model, step.model.memory
        self.state, self._session, self._smallest_batch_size = session.state, session, smallest_batch_size
        self.measurements: list[Measurement] = []
        self.remedy: Callable[[], AbstractContextManager[object]] = nullcontext
        self.idle_gradients = IdleGradients(step.model)
        self.output_size, self.notes = OutputSize(step.model), list[str]()
        self.before_draw: Restore | None = None  # sets the random generators
        self.optimizer_bytes: int | None = None
        self.sample_bytes, self.uses_batch_statistics = 0.0, False
        self._compiled_sizes: set[int] = set()

    def run(self, measurement: Measurement, coordinator: Coordinator = ALONE) -> Measurement:
        """Fill in the measurement, and restore the user's state. With a coordinator, all ranks run it together."""
        batch_size, is_probe = measurement.request
        self._session.display.trying(batch_size, len(self.measurements), is_probe=is_probe)
        self.measurements.append(measurement)
        try:
            work = partial(self._measure, measurement, coordinator)
            outcome = run_attempt(work, self.state, coordinator, self._may_retry)
        except Exception as error:
            if not isinstance(error, AutobatchError):
                vars(error).setdefault("__notes__", []).append(self.step.what_was_tried())
            raise
        if isinstance(outcome, Failure):
            measurement.failure = outcome
        else:
            self.model.reset()
            self.state.restore()
        self._session.between_trials()
        verdict = "fits" if measurement.fits else "does not fit"
        logger.debug(
            "Batch size %d %s; its peak was %s.", batch_size, verdict, format_bytes(measurement.usage.peak_bytes)
        )
        return measurement

    def run_smallest(self) -> Measurement:
        """A probe on this rank alone. One row would break BatchNorm."""
        return self.run(Measurement(Request(min(max(self._smallest_batch_size, 2), self.source.count), is_probe=True)))

    def _may_retry(self, error: BaseException) -> bool:
        """Whether the error may mean that the size being tried is too large."""
        cause, earlier, batch_size = cause_of(error), self.measurements[:-1], self.measurements[-1].request.batch_size
        if cause is Cause.DEVICE_LOST:
            passed = max((each.request.batch_size for each in earlier if each.fits), default=None)
            logger.error("The device was lost at batch size %d. The largest that ran was %s.", batch_size, passed)
        if cause is Cause.MAYBE_MEMORY:  # if the smallest size raises it too, it was something else
            return batch_size > self._smallest_batch_size
        if cause is Cause.TOO_SMALL:  # a symptom, once the size above has run out of memory
            return batch_size == 1 and not all(each.fits for each in earlier)
        return is_oom(error) or isinstance(error, UpdateInterruptedError)  # restoring undoes a custom step's update

    def _measure(self, measurement: Measurement, coordinator: Coordinator) -> None:
        batch_size, is_probe = measurement.request
        compilation, began = CompilationWatch(), time.perf_counter()
        if not is_probe:
            self.keep_only_graphs_for(batch_size)
        try:
            with ExitStack() as stack:
                stack.enter_context(uncompiled() if is_probe else compilation)
                stack.callback(stack.enter_context(Checkpoints()).free)
                stack.enter_context(self.remedy())
                stack.enter_context(self.memory.capped(measurement.allowed_bytes))
                # bitsandbytes never frees paged state, and torch does not count it.
                for paged in [
                    each for each in map(plain_optimizer, self.state.optimizers) if vars(each).get("is_paged")
                ]:
                    stack.enter_context(patched(paged, "is_paged", False))
                if is_probe:
                    stack.enter_context(self.output_size.watching(batch_size))
                    positions = self._random_positions()
                if is_probe and self.step.is_training:
                    stack.enter_context(modules_labelled(self.model.module, self.memory.labelled))
                    stack.enter_context(self.idle_gradients.watching())
                with self.memory.measure(trace=is_probe) as measurement.usage, self.state.copy_on_write.watch():
                    batch = self._run_steps(measurement, coordinator)
                self._time(measurement, batch)
                if is_probe and (self.before_draw or positions != self._random_positions() or _draws(measurement)):
                    measurement.generators_after = self.state.inventory.generators.save()
            if compilation.has_compiled:
                measurement.garbage_bytes = self.memory.release()
        finally:
            self.step.end_trial()
            measurement.seconds, measurement.has_compiled = time.perf_counter() - began, compilation.has_compiled
            if compilation.has_compiled:
                self._compiled_sizes.add(batch_size)

    def _random_positions(self) -> object:
        """On an accelerator dropout has a generator of its own, so a draw from the CPU's is of another kind."""
        is_host = self.memory.device.type == "cpu"
        return self.state.inventory.generators.positions_outside_torch(), is_host or torch.get_rng_state().tolist()

    def keep_only_graphs_for(self, batch_size: int) -> None:
        """Graphs of other sizes count against torch's recompile limit, and would make later ones dynamic."""
        if self._compiled_sizes - {batch_size}:
            torch.compiler.reset()
            self._compiled_sizes.clear()

    def _run_steps(self, measurement: Measurement, coordinator: Coordinator) -> Any:
        (batch_size, is_probe), first_step_size = measurement.request, measurement.first_step_size
        if self.memory.device.type == "cpu" and self.model.wrappers:
            self.model.reset()  # allocates DDP's buckets, which Python cannot see, inside the measurement
        self.step.begin_trial()
        # A scaler skips the updates that overflow, as the first often do, and then no optimizer state would be made.
        for scaler in filter(GradScaler.is_enabled, self.state.inventory.scalers):
            scaler.load_state_dict({**scaler.state_dict(), "scale": min(scaler.get_scale(), 1.0)})
        self.uses_batch_statistics = self.state.inventory.uses_batch_statistics()
        if first_step_size is not None:
            with uncompiled():
                self.run_step(self._draw(first_step_size), first_step_size)
        batch = self._draw(batch_size)
        # The second step runs beside the state that the first made. A forecast can add that up; fragmentation cannot.
        if self.memory.fragments or (not is_probe and first_step_size is None):
            self.run_step(batch, batch_size)
        # The next step may go differently, until one compiles nothing and leaves the allocator's cache as it found it.
        for _ in range(1 if is_probe else MOST_STEPS - 1):
            allocations, compilation = self.memory.device_allocations(), CompilationWatch()
            batch = self._draw(batch_size)  # while the last is still held, as in a loop
            with compilation:
                self.run_step(batch, batch_size)
            if not coordinator.check(compilation.has_compiled or self.memory.device_allocations() != allocations)[0]:
                break
        self.sample_bytes = local_bytes(tensors_in(batch), torch.device("cpu")) / batch_size
        if not is_probe or self.optimizer_bytes is None:  # later probes may leave the update out
            self.optimizer_bytes = bytes_of(
                state_of([*self.state.optimizers, *self.step.optimizers]), self.memory.device
            )
        clear_gradients(self.state.parameters())
        return None if is_probe else batch  # a forecast would take a batch that outlives the step for lasting state

    def run_step(self, batch: Any, batch_size: int) -> None:
        self.step.batch_size = batch_size
        token = current_trial.set(TrialRun())
        try:
            with torch.set_grad_enabled(self.step.is_training), self._session.signals.interruptible():
                self.step.run_trial(Batch(batch))
        finally:
            current_trial.reset(token)
        torch.clear_autocast_cache()

    def _time(self, measurement: Measurement, batch: Any) -> None:
        """Time some more steps, now that everything is warmed up. Loading is left out, since workers hide it."""
        retries = self.memory.allocator_retries()
        for _ in range(measurement.timed_steps):
            began = time.perf_counter()
            self.run_step(batch, measurement.request.batch_size)
            self.memory.synchronize()
            measurement.step_seconds.append(time.perf_counter() - began)
        measurement.allocator_retries = self.memory.allocator_retries() - retries

    def _draw(self, batch_size: int) -> object:
        self.step.batch_size = batch_size
        with self.memory.loading(), self._session.signals.interruptible():
            if self.before_draw is not None:
                self.before_draw()
            return self.source.draw(batch_size)


def _draws(measurement: Measurement) -> bool:
    """Whether the CPU's trace has a random operator other than noise or dropout."""
    return measurement.usage.trace is not None and not _DRAWING.isdisjoint(measurement.usage.trace.operators)
