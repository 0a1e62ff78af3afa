"""What has been tried for one batch, and what is to be tried next."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from autobatch.data.candidates import with_ragged_entries
from autobatch.data.layouts import Layout
from autobatch.data.micro_batches import Batch
from autobatch.report import Trial
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.plan import STAGES, WHOLE, Plan

logger = logging.getLogger("autobatch")
ALL_ROWS = 2**62


@dataclass
class Progress:
    """One batch on its way to a plan that fits."""

    batch: Batch
    analysis: Analysis | None = None
    analyses_made: int = 0
    layouts_to_try: list[Layout] | None = None  # first, because micro-batches of the one in use have failed
    refusal: str | None = None  # why gradient accumulation turned out not to be exact for this batch
    split_error: str | None = None  # what the step raised when the batch was split as a last resort
    unsuitable: str | None = None  # why an exact strategy was given up, where that was not for lack of memory
    failed: tuple[int, int] | None = None  # the stage and the rows of the last plan that ran out of memory
    refused_cost: float | None = None  # of the rows that ran at once, if the allocator has just refused them
    again: Plan | None = None  # the plan to repeat
    has_standing_update: bool = False  # a custom step's, from an attempt that failed or from a micro-batch
    side_effect: str | None = None  # a variable that a failed attempt changed, and that was not put back
    is_last_chance: bool = False
    is_unfit: bool = False
    is_retry: bool = False
    needs_reset: bool = False  # DDP's reducers must be rebuilt on all ranks or on none
    trials: list[Trial] = field(default_factory=list)
    cause: str | None = None  # of the last failure, until it has been logged

    @property
    def reason(self) -> str | None:
        """Why micro-batches may give another result than the whole batch."""
        return self.analysis.reason.text if self.analysis and self.analysis.reason else self.refusal

    @property
    def tries_chunks_first(self) -> bool:
        return self.reason is None and self.analysis is not None and self.analysis.tries_chunks_first

    def other_layouts(self) -> list[Layout]:
        """If the one in use gives each row one image, say: those that share them out unevenly. They are tried once."""
        layout = self.analysis.layout if self.analysis and self.analysis.fills_a_mask else None
        if layout is None or layout.ragged or self.reason is not None or self.layouts_to_try is not None:
            return []
        return list(with_ragged_entries(self.batch.inputs, layout))

    def plans_after(self, plans: list[Plan], plan: Plan) -> list[Plan]:
        return [each for each in plans if self._position(each) > self._position(plan)]

    def untried(self, plans: list[Plan]) -> list[Plan]:
        """Those that come after the last one that ran out of memory."""
        if self.failed is None:
            return plans
        return [each for each in plans if self._position(each) > (self.failed[0], -self.failed[1])]

    def _position(self, plan: Plan) -> tuple[int, int]:
        """Plans come in the order of this."""
        return STAGES.index(plan.stage), -(ALL_ROWS if plan == WHOLE else plan.rows_at_once(self.batch))

    def forget_later_failures(self) -> None:
        """Only the whole batch's failure still counts, once other plans have become the exact ones."""
        self.failed, self.again = self.failed and (0, ALL_ROWS), None

    def log_change(self, plan: Plan) -> None:
        batch, (stage, rows) = self.batch, self.failed or (0, 0)
        if plan.micro_batch_size and (STAGES[stage] == plan.stage or not plan.checkpoints):
            before = min(rows, batch.rows) if STAGES[stage] == plan.stage else batch.rows
            text = "Ran out of memory; the micro-batch size shrinks from %d to %d. %s"
            logger.warning(text, before, plan.rows_at_once(batch), self.cause)
        else:
            how = f", {plan.chunk_size} rows at a time" if plan.chunk_size else ""
            logger.warning("Ran out of memory; trying the strategy %s%s. %s", plan.strategy, how, self.cause)


class Order(NamedTuple):
    """What all ranks do in the next attempt."""

    plan: Plan
    micro_batches: int = 1
    is_skipped: bool = False
    needs_reset: bool = False
    counts_first: bool = False
