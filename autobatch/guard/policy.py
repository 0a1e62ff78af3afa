"""How many rows to run at once. It takes numbers and returns numbers, and never touches a device.

A piece's cost is its number of elements, rows times length, so that one long batch does not slow down the rest.
"""

from __future__ import annotations

import math

from pydantic import BaseModel

_FIRST_WAIT, _LONGEST_WAIT = 8, 1024
_CALM_STEPS = 16
# Closer than this, the gap between what passes and what fails is not worth another error.
_SETTLED_RATIO = 1.2


def piece_sizes(rows: int, micro_batch_size: int, smallest: int) -> list[int]:
    """Equal pieces and a remainder, which borrows from or joins its neighbour if it is below `smallest`."""
    whole, remainder = divmod(rows, max(micro_batch_size, 1))
    sizes = [micro_batch_size] * whole
    if not sizes or remainder >= smallest:
        return [*sizes, remainder]
    if remainder and micro_batch_size + remainder >= 2 * smallest:
        return [*sizes[:-1], micro_batch_size + remainder - smallest, smallest]
    return [*sizes[:-1], micro_batch_size + remainder]


def ladder(rows: int, smallest: int) -> list[int]:
    """The micro-batch sizes for a batch, falling. Halving keeps them few, and each may cost a compilation."""
    rungs = [rows]
    size = rows
    while size > smallest:
        size = max(smallest, -(-size // 2))
        if max(piece_sizes(rows, size, smallest)) < max(piece_sizes(rows, rungs[-1], smallest)):
            rungs.append(size)
    return rungs


class SizePolicy(BaseModel):
    passed_cost: float = 0
    failed_cost: float | None = None
    # Split batches to go until a larger size is tried, and what that count starts from after a failure.
    countdown: int = 0
    wait: int = 0
    # Steps that have passed at the cost that last failed. Enough of them, and that failure is forgotten.
    calm_steps: int = 0
    last_failed_cost: float = 0

    @property
    def is_limited(self) -> bool:
        return self.failed_cost is not None

    def choose(self, rungs: list[int], cost_per_row: float) -> int:
        allowed = self._allowed_cost()
        index = next((i for i, size in enumerate(rungs) if size * cost_per_row <= allowed), len(rungs) - 1)
        return rungs[index - 1 if index and self.countdown <= 0 else index]

    def _allowed_cost(self) -> float:
        if self.failed_cost is None:
            return math.inf
        if self.failed_cost <= self.passed_cost * _SETTLED_RATIO:
            return self.passed_cost
        return math.sqrt(self.passed_cost * self.failed_cost) if self.passed_cost else self.failed_cost * 0.75

    def record_failure(self, cost: float, *, is_first_of_batch: bool) -> None:
        if is_first_of_batch:
            is_repeat = self.wait and self.calm_steps < _CALM_STEPS
            if not is_repeat:
                self.wait = _FIRST_WAIT
            elif cost >= self.last_failed_cost:  # a cheaper failure narrows the limit down; it is no failed regrowth
                self.wait = min(2 * self.wait, _LONGEST_WAIT)
        self.failed_cost = min(cost, self.failed_cost or math.inf)
        if self.passed_cost >= cost:
            self.passed_cost = 0
        self.countdown, self.calm_steps, self.last_failed_cost = self.wait, 0, self.failed_cost

    def record_success(self, cost: float, *, was_split: bool) -> None:
        self.calm_steps += cost >= self.last_failed_cost
        self.passed_cost = max(self.passed_cost, cost)
        if self.failed_cost is None:
            return
        if cost >= self.failed_cost:  # the limit has lifted, so climb on at once
            self.failed_cost = 1.5 * cost if was_split else None
            self.countdown = 0
        elif was_split:
            self.countdown -= 1

    @property
    def is_watchful(self) -> bool:
        """Whether successes still teach it anything."""
        return self.is_limited or (self.wait > 0 and self.calm_steps < _CALM_STEPS)
