"""Forecasting how many rows fit, from the memory that is free and what a few rows are seen to take."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass

from autobatch.data.micro_batches import Batch
from autobatch.distributed.coordinator import Coordinator
from autobatch.guard.saving import StateSaver
from autobatch.memory import forecast
from autobatch.memory.counter import StorageCounter
from autobatch.memory.forecast import Forecast, Trace
from autobatch.memory.storages import clear_gradients
from autobatch.recovery.attempt import retry_once
from autobatch.recovery.compilation import uncompiled
from autobatch.recovery.failure import clear_frames
from autobatch.recovery.oom import Cause, cause_of
from autobatch.recovery.signals import signals_held
from autobatch.state.saved import SavedState
from autobatch.step.base import Step, TrialRun, current_trial
from autobatch.strategies.accumulate import run_whole
from autobatch.strategies.analysis.runs import private_copy

# Of the free memory, for what kernels take inside themselves and for fragmentation.
_SHARE_USED = {False: 0.95, True: 0.9}
_RETREAT = 0.85


@dataclass
class Room:
    """One step's forecast. Like the policy, it speaks of costs: the number of elements in a micro-batch."""

    step: Step
    saver: StateSaver
    _forecast: Forecast | None = None
    _row_cost: float = 0.0
    _correction: float = 1.0
    is_measured: bool = False

    @signals_held()
    def measure(self, batch: Batch, coordinator: Coordinator) -> None:
        """Trace forward and backward on this rank alone. The model is reset, and all else is left as it was."""
        self.is_measured, self._row_cost, release = True, batch.cost / batch.rows, self.step.model.memory.release
        sizes = [
            batch.min_rows + batch.splitter.multiple_of * more for more in ((0, 1) if batch.min_rows > 1 else (1, 2))
        ]
        with closing(retry_once(lambda: self.saver.save(batch, on_device=False), release)) as state:
            token = current_trial.set(TrialRun(is_analysis=True))
            try:
                state.free_gradients()
                with coordinator.local_collectives(), uncompiled(), self.step.frugal(), state.copy_on_write.watch():
                    self._forecast = forecast.fit({size: self._trace(batch, size, state) for size in sizes})
            except Exception as error:  # the sizes are then halved until one fits
                if cause_of(error) is Cause.DEVICE_LOST:
                    raise
                clear_frames(error)
            finally:
                current_trial.reset(token)
                retry_once(lambda: _put_back(state), release)

    def _trace(self, batch: Batch, size: int, state: SavedState) -> Trace:
        self.step.model.reset()
        clear_gradients(state.parameters())
        rows, counter = (
            private_copy(batch.copies_of(batch.complete_rows()[0], size)),
            StorageCounter(self.step.model.device, trace := Trace(0)),
        )
        with counter.watch():
            for _ in range(1 + self.step.is_training):  # the second runs beside the first one's gradients
                run_whole(self.step, rows)
        counter.trace = None
        return trace

    def fitting_cost(self, batch: Batch) -> float | None:
        """None if there is no forecast."""
        if self._forecast is None:
            return None
        model, memory = self.step.model, self.step.model.memory
        unseen = sum(wrapper.gathered_bytes() for wrapper in model.wrappers)  # no operator allocates that
        share = _SHARE_USED[memory.fragments]
        wanted = (self._forecast.peak_bytes(2 * batch.cost / self._row_cost) + unseen) / share
        if (free := memory.free_bytes(int(wanted))) is None:
            return None
        return self._forecast.largest_batch_size(free * share - unseen) * self._row_cost * self._correction

    def after_failure(self, batch: Batch, failed_cost: float) -> float | None:
        """What to try next. None if the forecast does not explain the failure, or has been wrong too often."""
        if (cost := self.fitting_cost(batch)) is None or cost > 1.5 * failed_cost:
            return None
        if cost > _RETREAT * failed_cost:
            self._correction *= _RETREAT * failed_cost / cost
            cost = _RETREAT * failed_cost
        if self._correction < 0.6:
            self._forecast = None
            return None
        return cost


def _put_back(state: SavedState) -> None:
    state.model.reset()
    state.restore(with_gradients=True, all_variables=True)
