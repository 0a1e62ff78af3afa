"""What the guard has learnt about how much fits. It takes numbers and returns numbers.

A micro-batch's cost is its number of elements, rows times length, so that one long batch does not slow the rest.
"""

from __future__ import annotations

import math

from pydantic import BaseModel

_FIRST_WAIT, _LONGEST_WAIT = 8, 1024
_CALM_STEPS = 16
# Closer than this, the gap between what passes and what fails is not worth another error.
_SETTLED_RATIO = 1.2


class CostLimit(BaseModel):
    """The highest cost that has passed, the lowest that has failed, and when to try a higher one again."""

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

    def choose(self, costs: list[float]) -> int | None:
        """Among falling costs, the index of the first that should fit or, when it is time to try more, the one before.

        None if even the last is known to fail.
        """
        allowed, is_due = self._allowed_cost(), self.countdown <= 0
        index = next((index for index, cost in enumerate(costs) if cost <= allowed), None)
        if index is not None:
            return max(index - is_due, 0)
        return len(costs) - 1 if is_due or costs[-1] < (self.failed_cost or math.inf) else None

    def allows(self, cost: float) -> bool:
        return cost <= self._allowed_cost()

    @property
    def settled_cost(self) -> float | None:
        """The cost given to `start_from`, for as long as nothing has contradicted it."""
        return self.passed_cost if self.failed_cost == self.passed_cost * _SETTLED_RATIO else None

    def start_from(self, cost: float) -> None:
        """Take this cost to be the limit, until it is time to try more."""
        self.passed_cost, self.failed_cost, self.last_failed_cost = cost, cost * _SETTLED_RATIO, cost * _SETTLED_RATIO
        self.countdown = self.wait = _FIRST_WAIT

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
            elif cost >= self.last_failed_cost:  # a cheaper failure only narrows the limit down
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
        if cost >= self.failed_cost:  # more memory has come free, so try more at once
            self.failed_cost = 1.5 * cost if was_split else None
            self.countdown = 0
        elif was_split:
            self.countdown -= 1

    @property
    def is_learning(self) -> bool:
        """Whether successes still teach it anything."""
        return self.is_limited or (self.wait > 0 and self.calm_steps < _CALM_STEPS)
