"""`memory_limit=` on a CPU, whose allocator cannot be capped: micro-batch sizes from a forecast for each new shape."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from autobatch.data.costliest import extents_of
from autobatch.data.micro_batches import Batch
from autobatch.data.sources import Source
from autobatch.data.structure import tensors_in
from autobatch.distributed.coordinator import ALONE, Coordinator
from autobatch.memory.storages import bytes_of
from autobatch.search.descent import probe
from autobatch.search.session import open_session
from autobatch.search.stages import start_trials
from autobatch.settings import SearchSettings
from autobatch.step.base import Step
from autobatch.step.undecorated import UndecoratedStep
from autobatch.strategies.accumulate import accumulate

_SHAPES_KEPT = 4096


class ForecastSizes:
    """The most rows that fit in a limit, by the shape of the batch."""

    def __init__(self, step: Step, limit_bytes: int) -> None:
        self._step, self._limit_bytes = step, limit_bytes
        self._known: dict[object, int] = {}

    def most_rows(self, batch: Batch, coordinator: Coordinator) -> tuple[int, bool]:
        """The most rows, and whether the model was reset to find that out."""
        shape = tuple(extents_of(batch.data).items())
        is_new = shape not in self._known
        if is_new:
            if len(self._known) >= _SHAPES_KEPT:
                del self._known[next(iter(self._known))]
            with coordinator.local_collectives():
                self._known[shape] = self._forecast(batch)
        return self._known[shape], is_new

    def _forecast(self, batch: Batch) -> int:
        step, source = _TwoMicroBatches(self._step), _FirstRows(batch)
        settings = SearchSettings(min_batch_size=max(min(batch.min_rows, batch.rows), 1))
        roots = [*self._step.roots(), *batch.args, batch.kwargs, self._step.inputs_with_gradients(batch)]
        with open_session(step.model, roots, ALONE) as session:
            forecast = probe(start_trials(session, step, source, settings, batch.data), settings)
        joining_bytes = 2 * step.output_bytes * batch.rows  # every micro-batch's outputs, and their concatenation
        return forecast.largest_batch_size(self._limit_bytes - joining_bytes) if forecast else 0


class _FirstRows(Source):
    """The first micro-batch of one batch."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self.count = batch, batch.rows

    def draw(self, batch_size: int) -> Batch:
        return self._batch.split(batch_size)[0]


class _TwoMicroBatches(UndecoratedStep):
    """A guarded step, run twice over, because the second micro-batch runs beside the first one's gradients."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.model, step.function, optimizers=[], is_training=step.is_training)
        self._step, self.output_bytes = step, 0.0

    def begin_trial(self) -> None:
        """The model stays in the mode that the user put it in."""

    def run_trial(self, batch: Batch) -> None:
        step, pair = self._step, [replace(batch.data), replace(batch.data)]
        outputs: Any = accumulate(step, pair) if step.is_atomic else [step.forward_backward(each) for each in pair]
        self.output_bytes = bytes_of(tensors_in(outputs)) / (2 * batch.data.rows)
        step.prepare_update()
        step.update()
