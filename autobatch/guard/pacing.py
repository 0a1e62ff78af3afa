"""Applying the size policy to real batches, and keeping the log and the counts."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from autobatch.data.batches import UnsplittableBatchError
from autobatch.errors import InvalidArgumentError, NothingFitsError
from autobatch.guard.pieces import Piece
from autobatch.guard.policy import SizePolicy, ladder
from autobatch.recovery.compilation import CompilationWatch
from autobatch.recovery.failure import Failure
from autobatch.report import Report, Trial
from autobatch.settings import read_stored

logger = logging.getLogger("autobatch")
# A failure that looks passing but comes back within this many steps is lasting.
_PASSING_GAP = 20
_THRASHING_STEPS, _THRASHING_WINDOW = 3, 5


@dataclass
class Stats:
    """Counts since the step was made, or since the state that it loaded."""

    steps: int = 0
    split_steps: int = 0
    recoveries: int = 0
    skipped: int = 0


class _Stored(BaseModel):
    format_version: Literal[1]
    micro_batch_size: int | None
    policy: SizePolicy
    stats: Stats


class Pacer:
    """What is learnt from one batch for the next."""

    def __init__(self) -> None:
        self.policy, self.stats = SizePolicy(), Stats()
        self.micro_batch_size: int | None = None
        self.is_last_skipped = False
        self.step_of_last_passing_failure = -_PASSING_GAP
        self._allocator_retries: int | None = None
        self._flushes: deque[bool] = deque(maxlen=_THRASHING_WINDOW)

    def is_thrashing(self, allocator_retries: int, *, has_failed: bool) -> bool:
        """Whether step after step fits only because the allocator flushes its cache, which is slow."""
        before, self._allocator_retries = self._allocator_retries, allocator_retries
        if not allocator_retries:
            return False
        self._flushes.append(before is not None and allocator_retries > before and not has_failed)
        if sum(self._flushes) < _THRASHING_STEPS:
            return False
        self._flushes.clear()
        return True

    def state_dict(self) -> dict[str, Any]:
        stored = _Stored(format_version=1, micro_batch_size=self.micro_batch_size, policy=self.policy, stats=self.stats)
        return stored.model_dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = read_stored(_Stored, state, "a step's state")
        self.micro_batch_size, self.policy, self.stats = stored.micro_batch_size, stored.policy, stored.stats


class Pace:
    """The piece size for one batch. While nothing has failed, it hardly looks at the batch."""

    def __init__(self, pacer: Pacer, whole: Piece, smallest: Callable[[], int]) -> None:
        self._pacer, self._whole, self._find_smallest = pacer, whole, smallest
        self._size: int | None = None  # None for the whole batch
        self._largest_run: int | None = None
        self._is_regrowth = False
        self._trials: list[Trial] = []
        self._policy_before: SizePolicy | None = None
        self._recoveries_before = pacer.stats.recoveries
        self.is_skipped = False

    @cached_property
    def _smallest(self) -> int:
        return self._find_smallest()

    @property
    def is_tight(self) -> bool:
        return self._pacer.policy.is_limited or self._has_failed

    @property
    def _has_failed(self) -> bool:
        return self._pacer.stats.recoveries > self._recoveries_before

    @property
    def largest_piece(self) -> int:
        return max(self._whole.sizes(self._size, self._smallest)) if self._size else self._whole.rows

    def check_splittable(self) -> None:
        """Cut the batch once, so that one which cannot be cut is refused now and not hours later."""
        if self._whole.rows >= 2:
            sizes = self._whole.sizes(-(-self._whole.rows // 2), 1)
            self._whole.cut(sizes, len(sizes))
        elif len(self._whole.cutter.split_by_user(self._whole.batch, 2)) > 1:
            raise InvalidArgumentError("split's second argument is the number of rows in each piece, not of pieces.")

    def choose(self, most_rows: int | None) -> None:
        policy = self._pacer.policy
        if not policy.is_limited and most_rows is None:
            return
        rungs = ladder(self._whole.rows, self._smallest)
        if most_rows is not None:
            rungs = [size for size in rungs if max(self._whole.sizes(size, self._smallest)) <= most_rows] or rungs[-1:]
        self._size = policy.choose(rungs, self._whole.cost_per_row)
        self._is_regrowth = policy.is_limited and policy.countdown <= 0

    def pieces_in(self, piece: Piece) -> int:
        return 1 if self._size is None else len(piece.sizes(self._size, self._smallest))

    def cut(self, piece: Piece, count: int) -> list[Piece]:
        """Into the number of pieces that the ranks have agreed on."""
        if count == 1:
            self._largest_run = None if piece is self._whole else self._largest_run
            return [piece]
        sizes = piece.sizes(self._size or piece.rows, self._smallest)
        if len(sizes) < count:  # another rank is short of memory
            evenly = piece.sizes(max(-(-piece.rows // count), self._smallest), self._smallest)
            sizes = evenly if len(evenly) <= count else sizes
        self._largest_run = max(sizes)
        return piece.cut(sizes, count)

    def _rows_run(self, piece: Piece) -> int:
        return min(self._largest_run or piece.rows, piece.rows)

    def smaller_size(self, piece: Piece) -> int | None:
        rows = self._rows_run(piece)
        rungs = (*ladder(self._whole.rows, self._smallest), *ladder(piece.rows, self._smallest))
        return next((size for size in rungs if size and max(piece.sizes(size, self._smallest)) < rows), None)

    def failed(self, piece: Piece, failure: Failure, compilation: CompilationWatch) -> bool:
        """Choose the size for the next attempt. False if there is none left to try."""
        pacer, rows = self._pacer, self._rows_run(piece)
        cause = f"{failure.message.partition(chr(10))[0][:300]} {compilation.describe()}"
        looks_passing = failure.is_fragmentation or compilation.has_compiled
        pacer.stats.recoveries += 1
        self._trials.append(Trial(batch_size=rows, fits=False, peak_bytes=None, seconds=0, error=failure.message))
        if looks_passing and not self._is_regrowth and self._is_long_since_passing_failure():
            pacer.step_of_last_passing_failure = pacer.stats.steps
            logger.warning(
                "Ran out of memory at micro-batch size %d, perhaps only once; trying %d again. %s", rows, rows, cause
            )
            return True
        if (smaller := self.smaller_size(piece)) is None:
            # One more try with a clean slate is all that is left, and a passing shortage needs no more.
            is_new = [trial.batch_size for trial in self._trials].count(rows) == 1
            if is_new:
                logger.warning(
                    "Ran out of memory at the smallest micro-batch size, %d; trying %d again. %s", rows, rows, cause
                )
            return is_new
        is_first = self._policy_before is None
        self._policy_before = self._policy_before or pacer.policy.model_copy()
        pacer.policy.record_failure(rows * self._whole.cost_per_row, is_first_of_batch=is_first)
        self._size = min(
            smaller, pacer.policy.choose(ladder(self._whole.rows, self._smallest), self._whole.cost_per_row)
        )
        logger.warning("Ran out of memory; the micro-batch size shrinks from %d to %d. %s", rows, self._size, cause)
        return True

    def _is_long_since_passing_failure(self) -> bool:
        return self._pacer.stats.steps - self._pacer.step_of_last_passing_failure >= _PASSING_GAP

    def peer_failed(self) -> None:
        self._pacer.stats.recoveries += 1
        logger.info("Another rank ran out of memory, so this one redoes the batch too.")

    def unfit(self, reason: str, device: str) -> NothingFitsError:
        self.is_skipped = True
        rows = self._trials[-1].batch_size if self._trials else self.largest_piece
        return NothingFitsError(
            f"Not even a piece of {rows} of this batch's {self._whole.rows} rows fits. {reason}\n"
            'Nothing was updated from it. Shorten the samples, lower min_micro_batch_size, or pass on_unfit="skip".',
            Report(batch_size=0, limited_by="out_of_memory", trials=self._trials, device=device),
        )

    def forget_failures(self) -> None:
        """A batch that fits at no size, or whose errors were not about memory, says nothing of the others."""
        self._pacer.policy = self._policy_before or self._pacer.policy

    def skipped(self) -> None:
        self.is_skipped = True
        self.forget_failures()
        self._pacer.stats.skipped += 1
        self._pacer.is_last_skipped = True

    def succeeded(self, allocator_retries: int) -> None:
        pacer, policy, was_split = self._pacer, self._pacer.policy, self._largest_run is not None
        is_thrashing = pacer.is_thrashing(allocator_retries, has_failed=self._has_failed)
        pacer.is_last_skipped = False
        pacer.stats.steps += 1
        pacer.stats.split_steps += was_split
        if not (was_split or policy.is_watchful or is_thrashing):
            pacer.micro_batch_size = self._rows_if_cheap()
            return
        before, rows = pacer.micro_batch_size, self._rows_run(self._whole)
        cost, failed_cost = rows * self._whole.cost_per_row, policy.failed_cost
        pacer.micro_batch_size = rows
        policy.record_success(cost, was_split=was_split)
        if failed_cost is not None and cost >= failed_cost:
            logger.info("The micro-batch size grows from %s to %d, which fits again.", before, rows)
        if is_thrashing and (smaller := self.smaller_size(self._whole)) is not None:
            policy.record_failure(cost, is_first_of_batch=True)
            logger.warning(
                "The allocator keeps flushing its cache; the micro-batch size shrinks from %d to %d.", rows, smaller
            )

    def _rows_if_cheap(self) -> int | None:
        """Counting with the user's `split` means cutting the batch into single rows, which is too slow to do always."""
        try:
            return None if self._whole.cutter.split else self._whole.rows_as_last_time()
        except UnsplittableBatchError:
            return None
