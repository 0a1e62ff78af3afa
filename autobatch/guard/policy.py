"""The micro-batch size policy: which plan to run next, given what has failed. It never touches a device."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel

from autobatch.data.micro_batches import Batch
from autobatch.guard.limit import CostLimit
from autobatch.settings import read_stored
from autobatch.strategies.plan import STAGES, WHOLE, Plan, Strategy

logger = logging.getLogger("autobatch")
# An error that looks transient but comes back within this many steps is taken to be lasting.
_TRANSIENT_GAP = 20
_FLUSHING_STEPS, _FLUSHING_WINDOW = 3, 5


@dataclass
class Stats:
    """Counts since the step was made, or since the state that it loaded."""

    steps: int = 0
    split_steps: int = 0
    recoveries: int = 0
    skipped: int = 0
    inexact_steps: int = 0


class _Stored(BaseModel):
    """A step's `state_dict()`. Version 1 had only what has no default here."""

    format_version: Literal[1, 2]
    micro_batch_size: int | None
    policy: CostLimit  # of the whole batch and of gradient accumulation
    stats: Stats
    strategy: Strategy | None = None
    limits: dict[str, CostLimit] = {}  # of the later stages


class MicroBatchPolicy:
    """Keeps a limit for each stage of plans, chooses by them, and counts what happened."""

    def __init__(self) -> None:
        self.limits, self.stats = {STAGES[0]: CostLimit()}, Stats()
        self.micro_batch_size: int | None = None
        self.strategy: Strategy = "whole"
        self._last_transient_step = -_TRANSIENT_GAP
        self._allocator_retries: int | None = None
        self._flushes: deque[bool] = deque(maxlen=_FLUSHING_WINDOW)

    @property
    def is_limited(self) -> bool:
        return self.limits[STAGES[0]].is_limited

    def allows_whole(self, batch: Batch) -> bool:
        """While nothing has failed, this does not look at the batch."""
        return not self.is_limited or self.limits[STAGES[0]].allows(batch.cost)

    def start_from(self, batch: Batch, rows: int) -> None:
        if not self.is_limited and rows < batch.rows:
            self.limits = {stage: CostLimit() for stage in STAGES[:2]}
            for limit in self.limits.values():
                limit.start_from(batch.cost * max(batch.sizes(rows)) / batch.rows)

    def choose(self, plans: list[Plan], batch: Batch) -> Plan | None:
        """The first plan that is not known to fail. If all are, the last, since this batch may be the exception."""
        for stage, group in groupby(plans, key=lambda plan: plan.stage):
            options = list(group)
            index = self.limits.get(stage, CostLimit()).choose(
                [_cost(plan.rows_at_once(batch), batch) for plan in options]
            )
            if index is not None:
                return options[index]
            # Until a later stage has been needed, the limit may be only the user's size to start from.
            if stage == "chunk" and self.limits.keys() <= set(STAGES[:2]):
                return options[-1]
        return plans[-1] if plans else None

    def may_try_again(self, plan: Plan) -> bool:
        """Whether an error that looks transient deserves a second attempt of the same plan."""
        limit = self.limits.get(plan.stage, CostLimit())
        if (limit.is_limited and limit.countdown <= 0) or self.stats.steps - self._last_transient_step < _TRANSIENT_GAP:
            return False
        self._last_transient_step = self.stats.steps
        return True

    def record_failure(self, stage: str, rows: int, batch: Batch, *, is_first_in_stage: bool) -> None:
        # Copies, so that the guard can put the old limits back if this batch turns out to fit in no way.
        limit = self.limits.get(stage, CostLimit()).model_copy()
        limit.record_failure(_cost(rows, batch), is_first_of_batch=is_first_in_stage)
        self.limits = {**self.limits, stage: limit}

    def record_success(self, plan: Plan, batch: Batch, allocator_retries: int, *, has_failed: bool) -> None:
        is_flushing, limit = self._keeps_flushing(allocator_retries, has_failed), self.limits.get(plan.stage)
        before, self.strategy, is_whole = (self.strategy, self.micro_batch_size), plan.strategy, plan == WHOLE
        self.stats.steps += 1
        self.stats.split_steps += not is_whole
        self.micro_batch_size = batch.rows_for_display() if is_whole else plan.rows_at_once(batch)
        if is_whole and not (is_flushing or (limit and limit.is_learning)):
            return
        limit = self.limits.setdefault(plan.stage, CostLimit())
        cost = batch.cost if is_whole else _cost(plan.rows_at_once(batch), batch)
        if limit.failed_cost is not None and cost >= limit.failed_cost:
            self._log_regrowth(*before)
        limit.record_success(cost, was_split=not is_whole)
        for stage in STAGES[: STAGES.index(plan.stage)]:
            # The whole batch cannot fit while a smaller part of it, in this stage, does not.
            if stage in self.limits and (stage != STAGES[0] or limit.countdown <= 0):
                self.limits[stage].countdown -= 1
        if is_flushing and plan.stage == STAGES[0]:
            limit.record_failure(cost, is_first_of_batch=True)
            rows, text = (
                self.micro_batch_size or 1,
                "The allocator keeps flushing its cache; the micro-batch size shrinks",
            )
            logger.warning("%s from %d to %d.", text, rows, -(-rows // 2))

    def _log_regrowth(self, strategy: Strategy, size: int | None) -> None:
        """From that strategy and size. The rows may only be longer than the last batch's, and no more in number."""
        if strategy != self.strategy and (strategy, self.strategy) != ("accumulate", "whole"):
            logger.info("The strategy goes from %s back to %s, which fits again.", strategy, self.strategy)
        elif size and self.micro_batch_size and self.micro_batch_size <= size:
            logger.info("A micro-batch size of %d fits again for rows of this length.", self.micro_batch_size)
        else:
            logger.info("The micro-batch size grows from %s to %s, which fits again.", size, self.micro_batch_size)

    def _keeps_flushing(self, allocator_retries: int, has_failed: bool) -> bool:
        """Whether step after step fits only because the allocator flushes its cache, which is slow."""
        before, self._allocator_retries = self._allocator_retries, allocator_retries
        if not allocator_retries:
            return False
        self._flushes.append(before is not None and allocator_retries > before and not has_failed)
        if sum(self._flushes) < _FLUSHING_STEPS:
            return False
        self._flushes.clear()
        return True

    def metrics(self, batch_size: int | None) -> dict[str, int]:
        """What the integrations give to loggers."""
        values = {"batch_size": batch_size, "micro_batch_size": self.micro_batch_size}
        values |= {"recoveries": self.stats.recoveries, "inexact_steps": self.stats.inexact_steps}
        return {f"autobatch/{name}": value for name, value in values.items() if value is not None}

    def state_dict(self) -> dict[str, Any]:
        later = {stage: limit for stage, limit in self.limits.items() if stage != STAGES[0]}
        known: dict[str, Any] = {
            "micro_batch_size": self.micro_batch_size,
            "stats": self.stats,
            "strategy": self.strategy,
        }
        return _Stored(format_version=2, policy=self.limits[STAGES[0]], limits=later, **known).model_dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = read_stored(_Stored, state, "a step's state")
        self.micro_batch_size, self.stats = stored.micro_batch_size, stored.stats
        self.limits = {STAGES[0]: stored.policy, **stored.limits}
        self.strategy = stored.strategy or ("accumulate" if stored.policy.is_limited else "whole")


def _cost(rows: int, batch: Batch) -> float:
    return batch.cost * rows / max(batch.rows, 1)
