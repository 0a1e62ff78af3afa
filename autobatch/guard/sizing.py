"""`memory_limit=` on a CPU, whose allocator cannot be capped: plans are chosen from a forecast."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from autobatch.data.costliest import extents_of
from autobatch.data.micro_batches import Batch
from autobatch.data.sources import Source
from autobatch.data.structure import tensors_in
from autobatch.distributed.coordinator import ALONE, Coordinator
from autobatch.memory.forecast import Forecast
from autobatch.memory.storages import bytes_of
from autobatch.search.descent import probe
from autobatch.search.session import open_session
from autobatch.search.stages import start_trials
from autobatch.settings import SearchSettings
from autobatch.state.objects import SavedObjects
from autobatch.state.reachable import objects_near
from autobatch.state.variables import SavedVariables
from autobatch.step.base import Step
from autobatch.step.undecorated import UndecoratedStep
from autobatch.strategies.accumulate import run_whole
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.errors import ChangesInput, is_from_recomputing
from autobatch.strategies.plan import Plan, applied

_SHAPES_KEPT = 4096


class Forecasts:
    """Says which plans fit in a limit, from probes of each new shape of batch."""

    def __init__(self, step: Step, limit_bytes: int) -> None:
        self._step, self.limit_bytes = step, limit_bytes
        self._known: dict[object, tuple[Forecast | None, float]] = {}

    def fitting(
        self, plans: list[Plan], batch: Batch, analysis: Analysis, coordinator: Coordinator
    ) -> tuple[list[Plan], bool]:
        """The plans from the first that fits, and whether the model was reset to find that out."""
        if batch.layout is None and batch.splitter.split is None:  # no smaller batch can be made to measure
            return plans, False
        shape, was_reset = tuple(extents_of(batch.data).items()), False
        for index, plan in enumerate(plans):
            if (key := (shape, plan.checkpoints)) not in self._known:
                if len(self._known) >= _SHAPES_KEPT:
                    del self._known[next(iter(self._known))]
                with coordinator.local_collectives():
                    self._known[key], was_reset = (
                        self._forecast(batch, Plan(checkpoints=plan.checkpoints), analysis),
                        True,
                    )
            forecast, output_bytes = self._known[key]
            peak = forecast.peak_bytes(plan.rows_at_once(batch)) if forecast else math.inf
            # Beside it are every micro-batch's outputs and their concatenation, or the whole batch's loss.
            beside = analysis.bytes_outside_chunks(batch.rows) if plan.chunk_size else 0
            if peak + 2 * output_bytes * batch.rows + beside <= self.limit_bytes:
                return plans[index:], was_reset
        return [], was_reset

    def _forecast(self, batch: Batch, plan: Plan, analysis: Analysis) -> tuple[Forecast | None, float]:
        """With the bytes of output for each row. There is none for a plan that does not suit the step."""
        while True:
            try:
                return self._probe(batch, plan, analysis)
            except ChangesInput:
                continue
            except Exception as error:
                if not (plan.checkpoints and is_from_recomputing(type(error), str(error))):
                    raise
                return None, 0.0

    def _probe(self, batch: Batch, plan: Plan, analysis: Analysis) -> tuple[Forecast | None, float]:
        step, source = _TwoMicroBatches(self._step), _FirstRows(batch)
        smallest = max(min(batch.min_rows, batch.rows), 1)
        settings = SearchSettings(min_batch_size=smallest, multiple_of=min(batch.splitter.multiple_of, smallest))
        roots = [*self._step.roots(), *batch.args, batch.kwargs, self._step.inputs_with_gradients(batch)]
        variables = SavedVariables(objects_near(roots, is_shallow=True), self._step.owner)
        save_objects = partial(SavedObjects, roots=roots, batch=batch.data)
        with open_session(step.model, roots, ALONE, variables=variables, save_objects=save_objects) as session:
            runner = start_trials(session, step, source, settings, batch.data)
            runner.remedy = lambda: applied(plan, self._step, batch, analysis, session.state)
            forecast = probe(runner, settings)
        return forecast, step.output_bytes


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
        step = self._step
        with step.model.deferred_sync() if step.is_training and step.is_atomic else nullcontext():
            outputs = [run_whole(step, replace(batch.data))]
        outputs.append(run_whole(step, replace(batch.data)))
        self.output_bytes = bytes_of(tensors_in(outputs)) / (2 * batch.data.rows)
        step.prepare_update()
        step.update()
