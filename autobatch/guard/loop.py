"""The guard's loop: choose a plan, attempt it, and after a failure choose again."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from autobatch.data.batches import UnsplittableBatchError
from autobatch.data.micro_batches import Batch, Split, Splitter
from autobatch.data.structure import name_of
from autobatch.distributed.coordinator import ALONE, Coordinator, current_coordinator
from autobatch.errors import AutobatchError, NothingFitsError, UpdateInterruptedError
from autobatch.guard.policy import MicroBatchPolicy, Shortage, smaller_size
from autobatch.guard.saving import StateSaver
from autobatch.guard.sizing import ForecastSizes
from autobatch.recovery.attempt import retry_once, roll_back, run_attempt
from autobatch.recovery.cleanup import clean_up
from autobatch.recovery.compilation import CompilationWatch
from autobatch.recovery.failure import Failure
from autobatch.recovery.oom import is_oom, may_be_oom
from autobatch.report import Report, Trial
from autobatch.settings import GuardSettings
from autobatch.state.saved import SavedState
from autobatch.step.base import Step, current_trial, leave_gradients
from autobatch.strategies.accumulate import accumulate, joined
from autobatch.torch_internals import scaler_stages, version_of

logger = logging.getLogger("autobatch")


@dataclass(frozen=True)
class Plan:
    """How to run the next attempt."""

    micro_batch_size: int | None = None  # None for the whole batch
    count: int = 1  # of micro-batches, once the ranks have agreed on it
    is_skipped: bool = False
    needs_reset: bool = False  # DDP's reducers must be rebuilt on all ranks or on none
    is_retry: bool = False


class Guard:
    """Runs a step on batch after batch, through out-of-memory errors. Collective, if the model has a wrapper."""

    def __init__(self, step: Step, settings: GuardSettings, split: Split | None, policy: MicroBatchPolicy) -> None:
        step.model.check_parallelism()
        self.step, self._settings, self._policy = step, settings, policy
        self._memory, self._saver = step.model.memory, StateSaver(step)
        self._splitter = Splitter(split, partial(_min_rows, settings, self._saver))
        self._limit_bytes = settings.memory_limit and settings.memory_limit.in_bytes(self._memory.total_bytes())
        is_forecast = self._limit_bytes and self._memory.device.type == "cpu"
        self._forecasts = ForecastSizes(step, self._limit_bytes or 0) if is_forecast else None
        self._is_first, self._has_split = True, False
        self._may_any_rank_split = True

    def run(self, data: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The step's output for the whole batch, or None if it was skipped."""
        batch = Batch(data, self._splitter, args, kwargs)
        if current_trial.get() is not None:
            return self._run_trial(batch)
        coordinator, limit = current_coordinator() if self.step.model.wrappers else ALONE, self._policy.limit
        try:
            with self._memory.capped(self._limit_bytes) if self._limit_bytes and not self._forecasts else nullcontext():
                return self._run(batch, coordinator)
        except BaseException as error:
            self._policy.limit, self._may_any_rank_split = limit, True  # such a batch says nothing of the others
            self._give_up(error, batch, coordinator)
            raise

    def _run(self, batch: Batch, coordinator: Coordinator) -> Any:
        step, policy, limit = self.step, self._policy, self._policy.limit
        plan, changed_input = self._first_plan(batch, coordinator), _watch_inputs(batch)
        # A custom step's micro-batches are attempted one by one. Any other step's only part is the whole batch.
        pending, done, outputs = deque([batch]), [], []
        shortages: list[Shortage] = []
        split_rows = None
        while pending:
            part, compilation = pending[0], CompilationWatch()
            plan, finish_agreeing = self._agree(plan, part, coordinator)
            with closing(self._saver.save(batch)) as state, compilation:
                work = partial(self._attempt, part, plan, state, compilation)
                outcome = run_attempt(work, state, coordinator, partial(_is_recoverable, batch, part, plan))
            finish_agreeing()
            if isinstance(outcome, Failure):
                if changed := changed_input():
                    raise AutobatchError(
                        f"The step ran out of memory after changing {changed} in place, so the batch cannot be redone. "
                        f"Change a copy instead. The error was: {outcome.message}"
                    )
                if outcome.is_own:
                    shortages.append(_shortage(outcome, _rows_at_once(part, plan), compilation))
                plan = self._next_plan(batch, part, plan, outcome, shortages, state)
                del state, work  # or their copies would still take memory when the next are made
                continue
            if plan.is_skipped:
                policy.limit = limit
                policy.stats.skipped += 1
                return None
            micro_batches, output = outcome
            split_rows = max(each.rows for each in micro_batches) if plan.count > 1 else split_rows
            pending.popleft()
            if plan.count > 1 and not step.is_atomic:
                pending.extendleft(reversed(micro_batches))
            else:
                done.append(part)
                outputs.append(output)
        step.update()
        if self._is_first and (changed := changed_input()):
            logger.warning("The step changes %s in place, so it cannot be retried. Change a copy.", changed)
        self._is_first = False
        policy.record_success(batch, split_rows, self._memory.allocator_retries(), has_failed=plan.is_retry)
        return outputs[0] if len(done) == 1 else joined(step, outputs, done, step.shares(done))

    def _first_plan(self, batch: Batch, coordinator: Coordinator) -> Plan:
        if self._is_first:
            with torch.inference_mode(False):
                retry_once(self.step.model.initialize, self._memory.release)
        self._saver.inventory(batch)
        if self._is_first:
            try:
                batch.check_splittable()
            except UnsplittableBatchError as error:
                self.step.warn_or_raise(error)
        if coordinator.world_size > 1 and not self._may_any_rank_split:
            return Plan()
        most_rows, was_reset = self._forecasts.most_rows(batch, coordinator) if self._forecasts else (None, False)
        plan = Plan(self._policy.first_size(batch, most_rows), needs_reset=was_reset and coordinator.world_size > 1)
        if most_rows is not None and (rows := max(batch.sizes(plan.micro_batch_size or batch.rows))) > most_rows:
            self._skip_or_raise(
                batch, rows, f"It is forecast to need more than memory_limit, {self._limit_bytes} bytes."
            )
            return replace(plan, is_skipped=True)
        return plan

    def _agree(self, plan: Plan, part: Batch, coordinator: Coordinator) -> tuple[Plan, Callable[[], None]]:
        """The plan that all ranks follow. While none has had to split, they start on it without waiting."""
        count = 1 if plan.micro_batch_size is None else len(part.sizes(plan.micro_batch_size))
        may_split = self._policy.limit.is_limited or self._forecasts is not None
        agreed = coordinator.begin(count, plan.is_skipped, plan.needs_reset, may_split)

        def finish() -> None:
            self._may_any_rank_split = bool(agreed()[-1])

        if self._may_any_rank_split or plan.is_retry or plan.micro_batch_size is not None:
            count, is_skipped, needs_reset, _ = agreed()
            plan = Plan(plan.micro_batch_size, count, bool(is_skipped), bool(needs_reset), plan.is_retry)
        return plan, finish

    def _attempt(self, part: Batch, plan: Plan, state: SavedState, compilation: CompilationWatch) -> Any:
        """All that can be undone. Returns the micro-batches, and the output if they were run."""
        if plan.needs_reset:
            roll_back(state)
        micro_batches = [] if plan.is_skipped else part.split(plan.micro_batch_size, plan.count)
        if len(micro_batches) > 1 and not self._has_split:
            self._warn_of_splitting(part)
        if not micro_batches or (len(micro_batches) > 1 and not self.step.is_atomic):
            return micro_batches, None
        with self._saver.watching(state, is_retry=plan.is_retry):
            output = accumulate(self.step, micro_batches)
        if compilation.has_compiled:  # that leaves tensors in reference cycles, which the update would run beside
            self._memory.release()
        self.step.prepare_update(is_memory_tight=plan.is_retry or self._policy.limit.is_limited)
        return micro_batches, output

    def _next_plan(
        self, batch: Batch, part: Batch, plan: Plan, failure: Failure, shortages: list[Shortage], state: SavedState
    ) -> Plan:
        self._policy.stats.recoveries += 1
        plan = Plan(plan.micro_batch_size, is_retry=True)
        if not failure.is_own:
            logger.info("Another rank ran out of memory, so this one redoes the batch too.")
        elif (size := self._policy.next_size(batch, part, shortages)) is not None:
            return plan if size == shortages[-1].rows else replace(plan, micro_batch_size=size)
        elif state.has_copies_on_device:
            logger.warning("Moving the copy of earlier gradients off the device to make room. Steps will be slower.")
            self._saver.on_device = False
        else:
            self._skip_or_raise(batch, shortages[-1].rows, f"It raised: {failure.message}", shortages)
            return replace(plan, is_skipped=True)
        return plan

    def _skip_or_raise(self, batch: Batch, rows: int, reason: str, shortages: Sequence[Shortage] = ()) -> None:
        finding = f"Not even a micro-batch of {rows} of this batch's {batch.rows} rows fits. {reason}"
        if self._settings.on_unfit == "skip":
            logger.warning("Skipping this batch. %s", finding.partition("\n")[0])
            return
        trials = [Trial(batch_size=s.rows, fits=False, peak_bytes=None, seconds=0, error=s.message) for s in shortages]
        raise NothingFitsError(
            f"{finding}\nNothing was updated from it. Shorten the samples, lower min_micro_batch_size, or pass "
            'on_unfit="skip".',
            Report(batch_size=0, limited_by="out_of_memory", trials=trials, device=str(self._memory.device)),
        )

    def _give_up(self, error: BaseException, batch: Batch, coordinator: Coordinator) -> None:
        """Make the other ranks raise too, and leave the model ready for another step."""
        try:
            coordinator.abandon(error, self.step.model)
        finally:
            with suppress(Exception):  # the device may be lost, and the error that says so must show
                inventory = self._saver.inventory()
                if isinstance(error, UpdateInterruptedError):
                    clean_up(self.step.model, inventory.parameters())
                    for scaler in inventory.scalers:
                        scaler_stages(scaler).clear()
                elif coordinator.world_size > 1:  # some rank has reset its model, so all must before they can go on
                    with closing(self._saver.save(batch)) as state:
                        roll_back(state)

    def _warn_of_splitting(self, batch: Batch) -> None:
        self._has_split = True
        self.step.on_first_split(batch)
        if self._saver.inventory().uses_batch_statistics():
            logger.warning(
                "BatchNorm takes its statistics from each micro-batch, so a split batch's result differs from the "
                "whole batch's. GroupNorm, LayerNorm and BatchNorm in eval mode are not affected."
            )

    def _run_trial(self, batch: Batch) -> Any:
        """For a search: the whole batch with no recovery, in the memory that a guarded step would hold."""
        self._saver.inventory(batch)
        for _ in range(1 + self.step.accumulates):  # the second batch of a window runs beside a copy of the gradients
            output, compilation = None, CompilationWatch()
            with closing(self._saver.save(batch)), compilation:
                output = accumulate(self.step, [batch])
                if compilation.has_compiled:
                    self._memory.release()
                self.step.prepare_update()
        self.step.update()
        if self.step.accumulates:
            leave_gradients()
        return output


def _min_rows(settings: GuardSettings, saver: StateSaver) -> int:
    return max(settings.min_micro_batch_size, 2 if saver.inventory().uses_batch_statistics() else 1)


def _rows_at_once(part: Batch, plan: Plan) -> int:
    return max(part.agreed_sizes(plan.micro_batch_size, plan.count)) if plan.count > 1 else part.rows


def _is_recoverable(batch: Batch, part: Batch, plan: Plan, error: BaseException) -> bool:
    # If the smallest micro-batch raises a doubtful error too, it was not for lack of memory.
    return is_oom(error) or (may_be_oom(error) and smaller_size(batch, part, _rows_at_once(part, plan)) is not None)


def _shortage(failure: Failure, rows: int, compilation: CompilationWatch) -> Shortage:
    cause = f"{failure.message.splitlines()[0][:300]} {compilation.describe()}"
    return Shortage(rows, failure.message, cause, failure.is_fragmentation or compilation.has_compiled)


def _watch_inputs(batch: Batch) -> Callable[[], str | None]:
    """A function that names an entry of the batch that has been changed in place since."""
    versions = [(path, tensor, version_of(tensor)) for path, tensor in batch.tensors if not tensor.is_inference()]
    return lambda: next((name_of(path) for path, tensor, version in versions if version_of(tensor) != version), None)
