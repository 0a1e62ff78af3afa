"""`objective="fastest"`: timing the sizes that fit."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Mapping

from autobatch.search.agreement import Together
from autobatch.search.descent import Descent

_AS_GOOD = 0.97
_HOPELESS = 0.8
_FEWEST_STEPS, _MOST_STEPS, _MOST_ROUNDS = 3, 30, 3
_SHARE_FOR_EACH = 1 / 16  # of the time budget, for one size in one round


def smallest_as_good(rates: Mapping[int, float]) -> int:
    return min(size for size, rate in rates.items() if rate >= _AS_GOOD * max(rates.values()))


class Timing:
    """Collective. Halves the size until the rate has clearly fallen, then times the contenders again."""

    def __init__(self, descent: Descent, together: Together) -> None:
        self._descent, self._together, self._ranks = descent, together, together.ranks
        self._deadline = time.monotonic() + descent.settings.timing_seconds
        self._step_seconds: dict[int, list[float]] = {}
        self._thrashing: set[int] = set()

    def fastest(self, largest: int) -> int:
        settings = self._descent.settings
        size, slow_in_a_row = largest, 0
        while slow_in_a_row < 2 and (size == largest or self._has_time()):
            self._time(size)
            rates = self._rates()
            slow_in_a_row = slow_in_a_row + 1 if rates.get(size, 0) < _HOPELESS * max(rates.values(), default=0) else 0
            if size <= max(settings.smallest_batch_size, 2):
                break
            size = max(settings.round_down(size / 2), settings.smallest_batch_size, 2)
        for _ in range(_MOST_ROUNDS - 1):  # in turn, so that a drift in speed touches all alike
            rates = self._rates()
            contenders = [size for size, rate in rates.items() if rate >= _HOPELESS * max(rates.values())]
            for size in contenders if len(contenders) > 1 else ():
                if self._has_time():
                    self._time(size)
        rates = self._rates()
        return smallest_as_good(rates) if rates else largest

    def _rates(self) -> dict[int, float]:
        """A size at which the allocator flushes its cache counts only if every size does."""
        rates = self._descent.rates
        return {size: rate for size, rate in rates.items() if size not in self._thrashing} or rates

    def _has_time(self) -> bool:
        return not self._ranks.largest(time.monotonic() >= self._deadline)[0]

    def _time(self, batch_size: int) -> None:
        allowed = self._descent.settings.timing_seconds * _SHARE_FOR_EACH
        rates = self._rates()
        steps = int(allowed * max(rates.values()) / batch_size) if rates else 0
        steps = min(max(steps, _FEWEST_STEPS), _MOST_STEPS)
        if not self._together.fits(batch_size, timed_steps=steps):
            return
        measurement = self._descent.measurements[-1]
        nanoseconds = math.ceil(statistics.median(measurement.step_seconds) * 1e9)
        slowest, retries = self._ranks.largest(nanoseconds, measurement.allocator_retries)
        self._step_seconds.setdefault(batch_size, []).append(max(slowest, 1) / 1e9)
        self._descent.rates[batch_size] = batch_size / statistics.median(self._step_seconds[batch_size])
        if retries:
            self._thrashing.add(batch_size)
