"""The guard's loop: choose a plan, attempt it, and after a failure choose again."""

from __future__ import annotations

import logging
from collections import deque
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from autobatch.data.micro_batches import Batch, Split, Splitter
from autobatch.distributed.coordinator import is_lost_connection
from autobatch.errors import AutobatchError, UpdateInterruptedError
from autobatch.guard import messages
from autobatch.guard.inputs import WatchedInputs
from autobatch.guard.planner import Planner
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.guard.progress import Order, Progress
from autobatch.guard.ranks import Ranks, StartOver
from autobatch.guard.saving import StateSaver
from autobatch.guard.updates import WatchedUpdates
from autobatch.recovery.attempt import retry_once, roll_back, run_attempt
from autobatch.recovery.cleanup import clean_up
from autobatch.recovery.compilation import CompilationWatch
from autobatch.recovery.failure import Failure
from autobatch.recovery.oom import Cause, cause_of, is_oom, may_be_oom
from autobatch.recovery.signals import signals_held
from autobatch.settings import GuardSettings
from autobatch.state.saved import SavedState
from autobatch.step.base import Step, current_trial, leave_gradients
from autobatch.strategies.accumulate import accumulate, run_whole
from autobatch.strategies.errors import NotExact, is_from_recomputing
from autobatch.strategies.joining import Joiner, Rule
from autobatch.strategies.plan import WHOLE, applied
from autobatch.strategies.recompute import Checkpoints, still_needed
from autobatch.torch_internals import scaler_stages

logger = logging.getLogger("autobatch")
# What a step may raise only because a micro-batch lacks something that the batch has, such as any label to count.
_SYMPTOMS_OF_SPLITTING = (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError)


class _Result(NamedTuple):
    """What an attempt gave: an output or, for a custom step, micro-batches to attempt one by one."""

    output: Any = None
    parts: list[Batch] | None = None
    contradiction: str | None = None


class Guard:
    """Runs a step on batch after batch, through out-of-memory errors. Collective, if the model has a wrapper."""

    def __init__(self, step: Step, settings: GuardSettings, split: Split | None, policy: MicroBatchPolicy) -> None:
        step.model.check_parallelism()
        self.step, self._settings, self._policy = step, settings, policy
        self._memory, self._ranks = step.model.memory, Ranks(step)
        self._saver = StateSaver(step, is_exact=settings.exact)
        min_rows = partial(_min_rows, settings, self._saver)
        self._splitter = Splitter(split, min_rows, settings.multiple_of, settings.micro_batch_size)
        self._planner = Planner(step, settings, self._saver, policy, is_split_given=split is not None)
        self._cap_bytes = self._memory.limit_bytes() if self._memory.spills else None
        if settings.memory_limit is not None and self._memory.device.type != "cpu":
            self._cap_bytes = settings.memory_limit.in_bytes(self._memory.total_bytes())
        self._checkpoints: list[Checkpoints] = []
        self._is_first, self._warnings = True, messages.Warnings(step, is_users_word=self._planner.is_users_word)

    def run(self, data: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keyword: str | None = None) -> Any:
        """The step's output for the whole batch, or None if it was skipped."""
        batch = Batch(data, self._splitter, args, kwargs, keyword)
        if current_trial.get() is not None:
            return self._run_trial(batch)
        limits = self._policy.limits
        with ExitStack() as until_done:
            try:
                self._ranks.assign()
                if not self._ranks.can_retry():
                    return self._run_unguarded(batch)
                with self._memory.capped(self._cap_bytes) if self._cap_bytes else nullcontext():
                    return self._run(batch, until_done)
            except BaseException as error:
                # Such a batch says nothing of others.
                self._policy.limits, self._planner.may_any_rank_split = limits, True
                self._give_up(error, batch)
                raise

    def _run(self, batch: Batch, until_done: ExitStack) -> Any:
        step, planner, limits = self.step, self._planner, self._policy.limits
        self._prepare(batch)
        progress, inputs = Progress(batch), WatchedInputs(batch)
        # A custom step's micro-batches are attempted one by one. Any other step's only part is the whole batch.
        pending, done, outputs = deque([batch]), [], []
        with self._ranks.around_attempts():
            while pending:
                part, compilation = pending[0], CompilationWatch()
                order, finish_agreeing = planner.agree(progress, part, step.coordinator)
                if progress.is_unfit and (self._settings.on_unfit == "raise" or self._ranks.joinable):
                    raise messages.nothing_fits(progress, str(self._memory.device), is_exact=self._settings.exact)
                is_tight = progress.is_retry or self._policy.is_limited
                if is_tight or order.plan != WHOLE:
                    until_done.enter_context(signals_held())
                is_split = order.micro_batches > 1 and order.plan.is_exact and not planner.is_users_word
                is_in_parts = is_split or bool(order.plan.chunk_size)
                state = self._saver.save(
                    batch, is_retry=progress.is_retry, is_memory_tight=is_tight, is_in_parts=is_in_parts
                )
                with closing(state), compilation:
                    updates = WatchedUpdates(step, state, part, is_split=is_split)
                    work = partial(self._attempt, progress, part, order, state, updates, compilation)
                    outcome = run_attempt(work, state, step.coordinator, partial(self._is_recoverable, progress, order))
                finish_agreeing()
                if isinstance(outcome, Failure):
                    standing = updates.standing_after_failure(outcome.message)
                    inputs.raise_if_changed(outcome.message)
                    self._saver.missed_optimizers.update(standing)
                    progress.has_standing_update |= self._warnings.of_standing_updates(standing)
                    progress.side_effect = progress.side_effect or state.variables.side_effect
                    if outcome.error_type is StartOver:
                        self._start_over(batch, state)
                    else:
                        planner.record_failure(progress, order, part, outcome, compilation, state.has_copies_on_device)
                    del state, work, updates  # or what they hold would still take memory in the next attempt
                    self._saver.look_again(batch)
                elif order.is_skipped:
                    return self._skip(progress, limits)
                elif outcome.parts:
                    pending.popleft()
                    pending.extendleft(reversed(outcome.parts))
                    progress.again = order.plan
                else:
                    done.append(pending.popleft())
                    progress.has_standing_update |= bool(pending)
                    outputs.append(outcome)
        if self._ranks.joinable:  # the gradients have only now been reduced
            step.prepare_update()
        step.update()
        if self._is_first:
            inputs.warn_if_unfit_for_retry()
        self._record_success(progress, order, outputs[-1].contradiction)
        if len(done) == 1:
            return outputs[0].output
        real = [index for index, part in enumerate(done) if not part.is_padding]
        joiner = Joiner([done[index].rows for index in real], [], is_training=step.is_training)
        return joiner.join([outputs[index].output for index in real], Rule("guess"))

    def _start_over(self, batch: Batch, state: SavedState) -> None:
        state.variables.restore(only_results=False)
        self._ranks.assign()
        self._planner.may_any_rank_split = True
        self._prepare(batch)

    def _run_unguarded(self, batch: Batch) -> Any:
        output = run_whole(self.step, batch)
        self.step.prepare_update()
        self.step.update()
        return output

    def _prepare(self, batch: Batch) -> None:
        if self._is_first:
            with torch.inference_mode(False):
                retry_once(self.step.model.initialize, self._memory.release)
        self._saver.inventory(batch)
        if self._is_first:  # a mistake in the user's own functions should show now, and not hours later
            if self._splitter.split is not None:
                batch.check_split()
            if callable(self.step.weight):
                self.step.shares([batch])

    def _attempt(
        self,
        progress: Progress,
        part: Batch,
        order: Order,
        state: SavedState,
        updates: WatchedUpdates,
        compilation: CompilationWatch,
    ) -> _Result:
        """All that can be undone."""
        step, plan, analysis, result = self.step, order.plan, progress.analysis, _Result()
        if order.needs_reset:
            roll_back(state, generation=0)
        if order.is_skipped:
            return result
        if order.micro_batches > 1 and not step.is_atomic:
            return _Result(parts=part.split(plan.micro_batch_size, order.micro_batches))
        changes = nullcontext() if analysis is None or plan == WHOLE else applied(plan, step, part, analysis, state)
        frugal = nullcontext() if plan == WHOLE else step.frugal()
        ranks = self._ranks.watching(part, is_as_in_plain_torch=plan == WHOLE and not progress.is_retry)
        writes = self._saver.watching(state, part, is_retry=progress.is_retry)
        self._checkpoints = still_needed(self._checkpoints)
        with Checkpoints() as checkpoints, writes, ranks, updates, changes, frugal:
            if order.micro_batches == 1 or analysis is None:
                result = _Result(run_whole(step, part))
            else:
                micro_batches = part.split(plan.micro_batch_size, order.micro_batches)
                is_checked = plan.is_exact and not self._planner.is_users_word
                analysis = analysis if plan.is_exact else analysis.for_inexact_split()
                output, shares = accumulate(
                    step, micro_batches, analysis, state, is_checked=is_checked, counts_first=order.counts_first
                )
                result = _Result(output, contradiction=shares.contradiction)
        if plan != WHOLE:  # a step that fits keeps its graphs for as long as it would unguarded
            self._checkpoints.append(checkpoints)
        if compilation.has_compiled:  # that leaves tensors in reference cycles, which the update would run beside
            self._memory.release()
        if not self._ranks.joinable:
            step.prepare_update(is_memory_tight=progress.is_retry or self._policy.is_limited)
        return result

    def _is_recoverable(self, progress: Progress, order: Order, error: BaseException) -> bool:
        plan = order.plan
        if may_be_oom(error):  # a library's error that the smallest plan raises twice was not for lack of memory
            return is_oom(error) or not progress.is_last_chance
        if isinstance(error, NotExact | StartOver) or (
            plan.changes_model and is_from_recomputing(type(error), str(error))
        ):
            return True
        is_guess = progress.analysis is not None and not progress.analysis.has_finished
        is_tentative = order.micro_batches > 1 and (plan.is_exact or is_guess) and not self._planner.is_users_word
        is_fatal = (
            isinstance(error, AutobatchError) or cause_of(error) is Cause.DEVICE_LOST or is_lost_connection(error)
        )
        if is_fatal or not isinstance(error, _SYMPTOMS_OF_SPLITTING):
            return False
        return is_tentative or (order.micro_batches > 1 and bool(progress.other_layouts()))

    def _skip(self, progress: Progress, limits: Any) -> None:
        if progress.is_unfit:
            error = messages.nothing_fits(progress, str(self._memory.device), is_exact=self._settings.exact)
            logger.warning("Skipping this batch. %s", str(error).partition("\n")[0])
        self._policy.limits = limits
        self._policy.stats.skipped += 1

    def _record_success(self, progress: Progress, order: Order, contradiction: str | None) -> None:
        policy, planner = self._policy, self._planner
        self._is_first = False
        policy.record_success(
            order.plan, progress.batch, self._memory.allocator_retries(), has_failed=progress.is_retry
        )
        if order.plan is not WHOLE or progress.analysis is not None or progress.is_retry:
            planner.record_success(progress, order)
            self._warnings.of_side_effects(planner.analyses.unrestored or progress.side_effect)
            self._warnings.of_uncopied(planner.analyses.uncopied)
            self._warnings.of_missing_cache(progress, order)
            self._warnings.of_rounding(progress, order, self._saver.inventory().parameters())
            policy.stats.inexact_steps += self._warnings.of_inexactness(progress, order, contradiction)

    def _give_up(self, error: BaseException, batch: Batch) -> None:
        """Make the other ranks raise too, and leave the model ready for another step."""
        coordinator = self.step.coordinator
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

    def _run_trial(self, batch: Batch) -> Any:
        """For a search: the whole batch with no recovery, in the memory that a guarded step would hold."""
        if (trial := current_trial.get()) is not None and trial.is_analysis:  # of a step that calls this one
            return run_whole(self.step, batch)
        self._saver.inventory(batch)
        for _ in range(1 + self.step.accumulates):  # the second batch of a window runs beside a copy of the gradients
            output, compilation = None, CompilationWatch()
            with closing(self._saver.save(batch)), compilation:
                output = run_whole(self.step, batch)
                if compilation.has_compiled:
                    self._memory.release()
                self.step.prepare_update()
        self.step.update()
        if self.step.accumulates:
            leave_gradients()
        return output


def _min_rows(settings: GuardSettings, saver: StateSaver) -> int:
    return max(settings.min_micro_batch_size, 2 if saver.inventory().uses_batch_statistics() else 1)
