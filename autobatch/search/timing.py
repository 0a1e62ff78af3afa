"""`objective="fastest"`: timing the sizes that fit."""

from __future__ import annotations

import math
import statistics
import time

from autobatch.distributed.coordinator import Coordinator
from autobatch.search.controller import Request
from autobatch.search.descent import Answer
from autobatch.search.trial import Measurement, TrialRunner
from autobatch.settings import SearchSettings

_AS_GOOD = 0.97
_HOPELESS = 0.8
_FEWEST_STEPS, _MOST_STEPS, _MOST_ROUNDS = 3, 30, 3
_SHARE_FOR_EACH = 1 / 16  # of the time budget, for one size in one round


def find_fastest(
    runner: TrialRunner, settings: SearchSettings, largest: Answer, coordinator: Coordinator
) -> tuple[int, dict[int, float]]:
    """The smallest size that is about as fast as any, and the samples a second at each size timed. Collective.

    It halves the size until the rate has clearly fallen, and then times the best sizes again.
    """
    deadline, budget = time.monotonic() + settings.timing_seconds, settings.budget_bytes(largest.limit_bytes)
    step_seconds: dict[int, list[float]] = {}
    rates: dict[int, float] = {}
    flushing: set[int] = set()

    def counted() -> dict[int, float]:
        """A size at which the allocator flushes its cache counts only if every size does."""
        return {size: rate for size, rate in rates.items() if size not in flushing} or rates

    def within(share: float) -> list[int]:
        return [size for size, rate in counted().items() if rate >= share * max(counted().values())]

    def has_time() -> bool:
        return not coordinator.all_reduce_max(time.monotonic() >= deadline)[0]

    def measure(size: int) -> None:
        steps = int(settings.timing_seconds * _SHARE_FOR_EACH * max(counted().values(), default=0) / size)
        steps = min(max(steps, _FEWEST_STEPS), _MOST_STEPS)
        measurement = runner.run(Measurement(Request(size), budget, timed_steps=steps), coordinator)
        if measurement.failure is None:
            nanoseconds = math.ceil(statistics.median(measurement.step_seconds) * 1e9)
            slowest, retries = coordinator.all_reduce_max(nanoseconds, measurement.allocator_retries)
            step_seconds.setdefault(size, []).append(max(slowest, 1) / 1e9)
            rates[size] = size / statistics.median(step_seconds[size])
            flushing.update([size] if retries else [])

    size, smallest, slow_in_a_row = largest.batch_size, max(settings.smallest_batch_size, 2), 0
    while slow_in_a_row < 2 and (size == largest.batch_size or has_time()):
        measure(size)
        slow_in_a_row = 0 if size in within(_HOPELESS) or not rates else slow_in_a_row + 1
        if size <= smallest:
            break
        size = max(settings.round_down(size / 2), smallest)
    for _ in range(_MOST_ROUNDS - 1):  # in turn, so that a drift in speed touches all alike
        contenders = within(_HOPELESS)
        for size in contenders if len(contenders) > 1 else ():
            if has_time():
                measure(size)
    return min(within(_AS_GOOD), default=largest.batch_size), rates
