"""The micro-batch size policy: which size to run next, given what has failed. It never touches a device."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from autobatch.data.micro_batches import Batch, halvings
from autobatch.guard.limit import CostLimit
from autobatch.settings import read_stored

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


class Shortage(NamedTuple):
    """An attempt in which this rank ran out of memory."""

    rows: int
    message: str
    summary: str  # for the log
    looks_transient: bool  # as after fragmentation, or a compilation


class _Stored(BaseModel):
    """A step's `state_dict()`."""

    format_version: Literal[1]
    micro_batch_size: int | None
    policy: CostLimit
    stats: Stats


class MicroBatchPolicy:
    """Chooses micro-batch sizes, and logs and counts what happened. A size of None is the whole batch."""

    def __init__(self) -> None:
        self.limit, self.stats = CostLimit(), Stats()
        self.micro_batch_size: int | None = None
        self._last_transient_step = -_TRANSIENT_GAP
        self._allocator_retries: int | None = None
        self._flushes: deque[bool] = deque(maxlen=_FLUSHING_WINDOW)

    def first_size(self, batch: Batch, most_rows: int | None) -> int | None:
        """While nothing has failed, this does not look at the batch."""
        if not self.limit.is_limited and most_rows is None:
            return None
        sizes = halvings(batch.rows, batch.min_rows)
        if most_rows is not None:
            sizes = [size for size in sizes if max(batch.sizes(size)) <= most_rows] or sizes[-1:]
        return self.limit.choose(sizes, batch.cost_per_row)

    def next_size(self, batch: Batch, part: Batch, shortages: list[Shortage]) -> int | None:
        """The size to try after the last shortage, which came from this part of the batch. None if none is left."""
        rows, _, message, looks_transient = shortages[-1]
        is_growing = self.limit.is_limited and self.limit.countdown <= 0
        if looks_transient and not is_growing and self.stats.steps - self._last_transient_step >= _TRANSIENT_GAP:
            self._last_transient_step = self.stats.steps
            text = "Ran out of memory at micro-batch size %d, perhaps only once; trying %d again. %s"
            logger.warning(text, rows, rows, message)
            return rows
        if (smaller := smaller_size(batch, part, rows)) is None:
            if [each.rows for each in shortages].count(rows) > 1:
                return None
            text = "Ran out of memory at the smallest micro-batch size, %d; trying %d again. %s"
            logger.warning(text, rows, rows, message)  # a transient shortage needs no more
            return rows
        # A copy, so that the guard can put the old limit back if this batch turns out to fit at no size.
        self.limit = self.limit.model_copy()
        is_first = all(each.rows == rows for each in shortages)
        self.limit.record_failure(rows * batch.cost_per_row, is_first_of_batch=is_first)
        size = min(smaller, self.limit.choose(halvings(batch.rows, batch.min_rows), batch.cost_per_row))
        logger.warning("Ran out of memory; the micro-batch size shrinks from %d to %d. %s", rows, size, message)
        return size

    def record_success(self, batch: Batch, split_rows: int | None, allocator_retries: int, *, has_failed: bool) -> None:
        """`split_rows` is the most rows that ran at once, or None if the batch ran whole."""
        is_flushing, limit = self._keeps_flushing(allocator_retries, has_failed), self.limit
        self.stats.steps += 1
        self.stats.split_steps += split_rows is not None
        if not (split_rows or limit.is_learning or is_flushing):
            self.micro_batch_size = batch.rows_for_display()
            return
        before, rows = self.micro_batch_size, split_rows or batch.rows
        self.micro_batch_size, cost = rows, rows * batch.cost_per_row
        if limit.failed_cost is not None and cost >= limit.failed_cost:
            logger.info("The micro-batch size grows from %s to %d, which fits again.", before, rows)
        limit.record_success(cost, was_split=split_rows is not None)
        if is_flushing and (smaller := smaller_size(batch, batch, rows)) is not None:
            limit.record_failure(cost, is_first_of_batch=True)
            text = "The allocator keeps flushing its cache; the micro-batch size shrinks from %d to %d."
            logger.warning(text, rows, smaller)

    def _keeps_flushing(self, allocator_retries: int, has_failed: bool) -> bool:
        """Whether step after step fits only because the allocator flushes its cache, which is slow."""
        before, self._allocator_retries = self._allocator_retries, allocator_retries
        self._flushes.append(before is not None and allocator_retries > before and not has_failed)
        if sum(self._flushes) < _FLUSHING_STEPS:
            return False
        self._flushes.clear()
        return True

    def state_dict(self) -> dict[str, Any]:
        stored = _Stored(format_version=1, micro_batch_size=self.micro_batch_size, policy=self.limit, stats=self.stats)
        return stored.model_dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = read_stored(_Stored, state, "a step's state")
        self.micro_batch_size, self.limit, self.stats = stored.micro_batch_size, stored.policy, stored.stats


def smaller_size(batch: Batch, part: Batch, rows: int) -> int | None:
    """The next size that gives this part of the batch micro-batches of fewer than `rows` rows."""
    sizes = (*halvings(batch.rows, batch.min_rows), *halvings(part.rows, part.min_rows))
    return next((size for size in sizes if size and max(part.sizes(size)) < rows), None)
