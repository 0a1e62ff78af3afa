"""Choosing each attempt's plan, together with the other ranks."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from autobatch.data.micro_batches import Batch
from autobatch.distributed.coordinator import Coordinator
from autobatch.errors import UnsupportedError
from autobatch.guard.analyses import Analyses
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.guard.progress import ALL_ROWS, Order, Progress
from autobatch.guard.room import Room
from autobatch.guard.saving import StateSaver
from autobatch.guard.sizing import Forecasts
from autobatch.memory import host
from autobatch.recovery.compilation import CompilationWatch
from autobatch.recovery.failure import Failure
from autobatch.recovery.oom import Cause
from autobatch.report import Trial
from autobatch.settings import GuardSettings
from autobatch.state.inventory import Inventory
from autobatch.step.base import Step
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.checkpoint import checkpoint_depth
from autobatch.strategies.errors import ChangesInput, LongerInput, NeedsCountsFirst, StaleAnalysis, is_from_recomputing
from autobatch.strategies.plan import STAGES, WHOLE, Plan, plans_for

logger = logging.getLogger("autobatch")
_MOST_ANALYSES = 3  # for one batch
_LONGEST_PAUSE = 1024
_WORTH_GROWING = 1.25


class _Proposal(NamedTuple):
    """What one rank needs of the next attempt. The largest of each over the ranks is what they agree on."""

    may_split: int
    stage: int
    micro_batches: int
    is_split: int
    is_unanalysed: int
    accumulates: int
    cannot_accumulate: int
    tries_chunks_first: int
    is_unfit: int
    needs_reset: int
    counts_first: int
    has_no_rows: int


class Planner:
    """Turns the policy's limits, the analysis and a batch's failures into orders."""

    def __init__(
        self, step: Step, settings: GuardSettings, saver: StateSaver, policy: MicroBatchPolicy, *, is_split_given: bool
    ) -> None:
        self._step, self._settings, self._saver, self._policy = step, settings, saver, policy
        self.analyses, self._start = Analyses(step, saver, policy), settings.micro_batch_size
        self._room = Room(step, saver)
        self.is_users_word = step.is_atomic and (step.has_weight or step.join is not None or is_split_given)
        memory, limit = step.model.memory, settings.memory_limit
        is_forecast = limit is not None and memory.device.type == "cpu"
        self._forecasts = Forecasts(step, limit.in_bytes(memory.total_bytes())) if limit and is_forecast else None
        self._checkpoint_depths = WeakKeyDictionary[Inventory, int]()  # finding one walks all modules many times
        self.may_any_rank_split, self._counts_first = True, False
        self._refusal, self._pause, self._next_pause = "", 0, 0  # accumulation pauses after it was refused

    def agree(self, progress: Progress, part: Batch, coordinator: Coordinator) -> tuple[Order, Callable[[], None]]:
        """The next order, and a function to call after the attempt. While no rank has had to split, none waits."""
        is_waiting = self.may_any_rank_split or progress.is_retry or coordinator.world_size == 1
        while True:
            chosen = self._choose(progress, coordinator) if is_waiting else WHOLE
            if coordinator.world_size == 1 and chosen == WHOLE and not progress.is_unfit:
                return Order(WHOLE), _nothing
            result = coordinator.begin(*self._proposal(chosen, progress, part))
            finish = partial(self._note_limits, result)
            if not is_waiting:
                return Order(WHOLE), finish
            agreed = _Proposal(*result())
            is_refused = agreed.accumulates and (agreed.cannot_accumulate or agreed.tries_chunks_first)
            if agreed.is_unfit or not (agreed.is_split and (agreed.is_unanalysed or is_refused)):
                break
            coordinator.cancel()  # some rank cannot follow yet, so all choose again
            if agreed.is_unanalysed:
                self._analysis(progress, coordinator)
            elif agreed.cannot_accumulate:
                self._refuse(progress, progress.reason or "it is not exact on another rank")
            elif progress.tries_chunks_first:
                self._give_up_chunks(progress)
        progress.needs_reset = False
        plan, stage, count = chosen or WHOLE, STAGES[agreed.stage], agreed.micro_batches
        if stage != plan.stage:
            own = [each for each in self._plans(progress) if each.stage == stage]
            plan = (own[0] if own else plan)._replace(stage=stage, micro_batch_size=plan.micro_batch_size)
        if count > 1:
            is_shared = self._step.model.ranks_sharing_a_batch > 1  # then the sizes must follow from the count alone
            sizes = part.agreed_sizes(None if is_shared else plan.micro_batch_size, count)
            plan = plan._replace(micro_batch_size=sizes[0])
            if is_shared and agreed.has_no_rows:
                raise UnsupportedError(
                    "Tensor-parallel ranks must split a batch alike, but one found no way. Pass split=."
                )
        needs_reset = bool(agreed.needs_reset) and coordinator.world_size > 1
        return Order(plan, count, bool(agreed.is_unfit), needs_reset, bool(agreed.counts_first)), finish

    def _proposal(self, chosen: Plan | None, progress: Progress, part: Batch) -> _Proposal:
        plan = chosen or WHOLE
        count = len(part.sizes(plan.micro_batch_size)) if plan.micro_batch_size else 1
        return _Proposal(
            may_split=self._policy.is_limited or self._forecasts is not None,
            stage=STAGES.index(plan.stage),
            micro_batches=count,
            is_split=chosen != WHOLE,
            is_unanalysed=progress.analysis is None,
            accumulates=count > 1 and plan.is_exact,
            # A single row is its own only micro-batch, whatever the loss.
            cannot_accumulate=not (self.is_users_word or progress.reason is None) and progress.batch.rows > 1,
            tries_chunks_first=progress.tries_chunks_first,
            is_unfit=progress.is_unfit,
            needs_reset=progress.needs_reset,
            counts_first=self._counts_first,
            has_no_rows=part.layout is None and part.splitter.split is None,
        )

    def _note_limits(self, result: Callable[[], list[int]]) -> None:
        self.may_any_rank_split = bool(_Proposal(*result()).may_split)

    def _choose(self, progress: Progress, coordinator: Coordinator) -> Plan | None:
        """None asks all ranks to analyse the step, which is quicker at the same time than one after another."""
        policy = self._policy
        if progress.again is not None:
            return progress.again
        is_whole_in_question = progress.failed is None and self._forecasts is None
        if is_whole_in_question and policy.allows_whole(progress.batch) and not self._start:
            if coordinator.world_size > 1:  # another rank may split, and then need not wait for this one's analysis
                self._recall_analysis(progress)
            return WHOLE
        self._recall_analysis(progress)
        if progress.analysis is None and coordinator.world_size > 1:
            return None
        self._analysis(progress, coordinator)
        batch = progress.batch
        # The user's size is no proof that the whole batch fails, and only a failure excuses an inexact step.
        if self._start and batch.rows > 1 and any(plan.is_exact for plan in self._plans(progress)[1:]):
            policy.start_from(batch, self._start)
        self._start = None
        if self._step.is_atomic and self._may_accumulate(progress) and batch.rows > 2 * batch.min_rows:
            self._aim_at_what_fits(progress, coordinator)
        plans = self._plans(progress)
        left = progress.untried(plans)
        if self._forecasts is not None and progress.analysis is not None:
            left, was_reset = self._forecasts.fitting(left, batch, progress.analysis, coordinator)
            progress.needs_reset |= was_reset
        plan = policy.choose(left, batch)
        if progress.tries_chunks_first and not (plan and plan.is_exact and self._has_room_for_chunks(progress)):
            self._give_up_chunks(progress)
            return self._choose(progress, coordinator)
        if plan is None and progress.failed is not None and not progress.is_last_chance:
            plan, progress.is_last_chance = plans[-1], True  # a transient shortage needs no more
            logger.warning(
                "Ran out of memory at the smallest micro-batch size, %d; trying %d again. %s",
                min(progress.failed[1], batch.rows),
                plan.rows_at_once(batch),
                progress.cause,
            )
        elif plan is not None and progress.cause is not None:
            progress.log_change(plan)
        progress.is_unfit, progress.cause = plan is None, None
        return plan or WHOLE

    def _has_room_for_chunks(self, progress: Progress) -> bool:
        """Trying would show that too, but a host that runs out may kill the process."""
        if self._step.model.device.type != "cpu" or progress.analysis is None:
            return True
        return progress.analysis.bytes_outside_chunks(progress.batch.rows) <= host.own_share_bytes()

    def _give_up_chunks(self, progress: Progress) -> None:
        if progress.analysis is not None:
            progress.analysis.tries_chunks_first = False
        progress.forget_later_failures()

    def _aim_at_what_fits(self, progress: Progress, coordinator: Coordinator) -> None:
        """After an allocator's error, and when it is time to try more, look at the free memory rather than halve."""
        batch, room, limit = progress.batch, self._room, self._policy.limits[STAGES[0]]
        failed_cost, progress.refused_cost, cost = progress.refused_cost, None, None
        if failed_cost is not None:
            if not room.is_measured:
                room.measure(batch, coordinator)
                progress.needs_reset = True
            cost = room.after_failure(batch, failed_cost)
        elif limit.settled_cost and limit.countdown <= 0 and (cost := room.fitting_cost(batch)) is not None:
            cost = cost if cost > _WORTH_GROWING * limit.settled_cost else limit.settled_cost
        if cost:
            limit.start_from(cost)
        if limit.settled_cost and room.is_measured:
            unit = batch.splitter.multiple_of
            most = max(int(limit.settled_cost * batch.rows / batch.cost * (1 + 1e-9)) // unit, 1)
            batch.fitting_rows = unit * math.ceil(
                batch.rows // unit / math.ceil(batch.rows // unit / most)
            )  # as even as can be

    def _analysis(self, progress: Progress, coordinator: Coordinator) -> None:
        self._recall_analysis(progress)
        if progress.analysis is None:
            analysis = self.analyses.make(progress.batch, coordinator, progress.layouts_to_try or ())
            progress.needs_reset = True
            progress.analyses_made += 1
            if analysis.reason is not None:
                logger.info("Gradient accumulation is not known to be exact, because %s.", analysis.reason.text)
            self._use(analysis, progress)

    def _recall_analysis(self, progress: Progress) -> None:
        is_unanalysed = progress.analysis is None and not progress.analyses_made
        if is_unanalysed and (analysis := self.analyses.known(progress.batch)) is not None:
            self._use(analysis, progress)

    def _use(self, analysis: Analysis, progress: Progress) -> None:
        if self._pause and progress.refusal is None:
            self._pause, progress.refusal = self._pause - 1, self._refusal
        progress.analysis = analysis
        progress.batch.use_layout(analysis.layout, analysis.min_rows)
        progress.batch.is_grouped = analysis.ignores_padding

    def _may_accumulate(self, progress: Progress) -> bool:
        return self.is_users_word or (progress.reason is None and not progress.tries_chunks_first)

    def _plans(self, progress: Progress) -> list[Plan]:
        if progress.analysis is None:
            return [WHOLE]
        if (inventory := self._saver.inventory()) not in self._checkpoint_depths:
            self._checkpoint_depths[inventory] = checkpoint_depth(inventory.outermost_modules())
        return plans_for(
            self._step,
            progress.batch,
            progress.analysis,
            self._checkpoint_depths[inventory],
            may_accumulate=self._may_accumulate(progress),
            may_be_inexact=not self._settings.exact,
        )

    def record_failure(
        self,
        progress: Progress,
        order: Order,
        part: Batch,
        failure: Failure,
        compilation: CompilationWatch,
        has_copies: bool,
    ) -> None:
        """`has_copies` says that saved state took device memory."""
        plan, batch, policy = order.plan, progress.batch, self._policy
        rows = None if plan == WHOLE else plan.rows_at_once(part)
        progress.is_retry, progress.again = True, None
        if not failure.is_own:
            policy.stats.recoveries += 1
            logger.info("Another rank could not finish the attempt, so this one redoes the batch too.")
        elif failure.cause in (Cause.OTHER, Cause.TOO_SMALL):
            self._record_refusal(progress, plan, failure)
        else:
            policy.stats.recoveries += 1
            shown = rows or batch.rows_for_display() or 1
            progress.trials.append(
                Trial(batch_size=shown, fits=False, peak_bytes=None, seconds=0, error=failure.message)
            )
            cause = f"{failure.message.splitlines()[0][:300]} {compilation.describe()}"
            if (failure.is_fragmentation or compilation.has_compiled) and policy.may_try_again(plan):
                progress.again = plan
                logger.warning(
                    "Ran out of memory at micro-batch size %d, perhaps only once; trying %d again. %s",
                    shown,
                    shown,
                    cause,
                )
            elif has_copies and progress.analysis and self._is_end_of_cheap_plans(progress, plan):
                logger.warning(
                    "Moving the copies that a retry needs off the device to make room. Steps will be slower."
                )
                self._saver.on_device, progress.again = False, plan
            else:
                self._record_shortage(progress, plan.stage, rows, cause)
                if failure.requested_bytes is not None and plan.stage == STAGES[0]:
                    progress.refused_cost = batch.cost * (1 if rows is None else rows / batch.rows)

    def _is_end_of_cheap_plans(self, progress: Progress, plan: Plan) -> bool:
        """Whether the next plan would recompute rows that are already as few as can be, or would be inexact."""
        later = progress.plans_after(self._plans(progress), plan)
        return not later or (
            later[0].stage != plan.stage and (plan.micro_batch_size is not None or not later[0].is_exact)
        )

    def _record_shortage(self, progress: Progress, stage: str, rows: int | None, cause: str) -> None:
        is_first = progress.failed is None or progress.failed[0] != STAGES.index(stage)
        self._policy.record_failure(stage, rows or progress.batch.rows, progress.batch, is_first_in_stage=is_first)
        progress.failed, progress.cause = (STAGES.index(stage), rows or ALL_ROWS), cause

    def _record_refusal(self, progress: Progress, plan: Plan, failure: Failure) -> None:
        """A strategy has found that it does not suit the batch."""
        kind = failure.error_type
        is_recomputation = plan.changes_model and is_from_recomputing(kind, failure.message)
        if issubclass(kind, NeedsCountsFirst) and not self._counts_first:
            self._counts_first, progress.again = True, plan
        elif issubclass(kind, ChangesInput):
            progress.again = plan
        elif progress.batch.is_grouped and progress.analysis and plan.micro_batch_size:
            progress.batch.is_grouped = progress.analysis.ignores_padding = False
            progress.again = plan
        elif issubclass(kind, StaleAnalysis) and progress.analyses_made < _MOST_ANALYSES:
            progress.analysis, progress.analyses_made = None, progress.analyses_made or 1
        elif issubclass(kind, LongerInput) and progress.analysis:
            progress.analysis.runs_longer_calls_whole, progress.again = True, plan
        elif plan.micro_batch_size and not is_recomputation and (layouts := progress.other_layouts()):
            progress.analysis, progress.analyses_made = None, progress.analyses_made or 1
            progress.layouts_to_try = layouts
        elif plan.micro_batch_size and plan.is_exact and not is_recomputation:
            self._refuse(progress, failure.message.splitlines()[0][:300])
            self._refusal, self._pause = progress.refusal or "", self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        else:
            smallest = [each for each in self._plans(progress) if each.stage == plan.stage][-1:] or [plan]
            reason = failure.message.splitlines()[0][:300].rstrip(".")
            cause = f"The strategy {plan.strategy} does not suit this step: {reason}"
            if plan.is_exact:
                progress.unsuitable = cause
            else:
                progress.split_error = reason
            self._record_shortage(progress, plan.stage, smallest[0].rows_at_once(progress.batch), cause)
            progress.is_last_chance = True

    def _refuse(self, progress: Progress, reason: str) -> None:
        logger.info("Gradient accumulation would not be exact for this batch, because %s.", reason)
        progress.refusal = reason
        progress.forget_later_failures()

    def record_success(self, progress: Progress, order: Order) -> None:
        if order.plan.chunk_size and progress.analysis is not None:
            progress.analysis.has_chunked = True
        if order.micro_batches > 1 and order.plan.is_exact:
            self._next_pause = 0


def _nothing() -> None:
    """A single process has no agreement to finish."""
