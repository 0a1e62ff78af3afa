"""Which batch size to try next. It takes numbers and returns numbers, and never touches a device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from autobatch.memory import forecast
from autobatch.memory.forecast import Forecast, Trace
from autobatch.settings import SearchSettings

_TINY_PROBE_STEPS = (0, 1, 3, 5)  # above the first probe; the last replaces a first that ran differently
_MIDDLE_PROBE_SHARES = (1 / 8, 1 / 6)
_KERNELS_SETTLE_AT = 16  # the CPU's convolutions change algorithm at this size
_FAR_BEYOND = 8
_GUIDED_TRIALS = 4
_BLIND_GROWTH = 4
_BISECTION_TOLERANCE = 0.01
_FIRST_RETREAT = 0.03
_REPLAY_STEP, _MOST_REPLAYS = 0.01, 24


class Request(NamedTuple):
    """A batch size to run. A probe is a small one, run eagerly and traced for the forecast."""

    batch_size: int
    is_probe: bool = False


@dataclass(frozen=True)
class Outcome:
    """What the controller is told of a trial."""

    request: Request
    fits: bool
    limit_bytes: int | None  # as known after the trial
    tensor_peak_bytes: int | None = None  # if the trial ran to its end
    reached_bytes: int | None = None  # if the allocator refused it: the most that tensors held, with the request
    is_memory: bool = True  # False for a kernel's size limit, from which no headroom need be kept
    trace: Trace | None = None
    needed_bytes: int | None = None  # with fragmentation, for a compiled step, which the forecast cannot replay


class Controller:
    """Probes, forecasts, and descends from the forecast. Where trials contradict the forecast, it bisects.

    Args:
        ceiling: The largest size in question.
        fragments: Sizes may fail a little below the forecast.
        replay: Says, without computing, whether a size's forecast allocations fit in so many bytes.
        is_confirming: The ceiling has passed on each rank alone, so a size that fails now is nearly right.
    """

    def __init__(
        self,
        settings: SearchSettings,
        ceiling: int,
        limit_bytes: int | None,
        *,
        fragments: bool = False,
        replay: Callable[[Forecast, int, int], bool] = lambda *_: True,
        is_confirming: bool = False,
    ) -> None:
        self.ceiling = ceiling
        self.limit_bytes = limit_bytes
        self.outcomes: list[Outcome] = []
        self._settings = settings
        self._fragments, self._is_confirming = fragments, is_confirming
        self._replay, self._starts_at_ceiling = replay, is_confirming or settings.start is not None
        self._replayed: dict[tuple[int, int], bool] = {}
        self._traces: dict[int, Trace] = {}
        self._fitted: Forecast | None = None
        self._is_forecast_confirmed = False

    @property
    def budget_bytes(self) -> int | None:
        return self._settings.budget_bytes(self.limit_bytes)

    @property
    def forecast(self) -> Forecast | None:
        peaks = {o.request.batch_size: o.tensor_peak_bytes for o in self.outcomes if o.tensor_peak_bytes}
        return self._fitted or forecast.line_through(peaks)

    def record(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self.limit_bytes = outcome.limit_bytes
        if outcome.trace is None:
            return
        batch_size, before = outcome.request.batch_size, self._fitted
        self._traces[batch_size] = outcome.trace
        self._fitted = forecast.fit(self._traces)
        if before and self._fitted and batch_size >= _KERNELS_SETTLE_AT:
            far = 8 * batch_size
            self._is_forecast_confirmed = math.isclose(
                before.peak_bytes(far), self._fitted.peak_bytes(far), rel_tol=2e-3
            )

    def next_request(self) -> Request | None:
        """What to run next, or None when `answer` is final."""
        smallest, top = self._settings.smallest_batch_size, self._top()
        if top < smallest:
            return None
        if (probe := self._next_probe(top)) is not None:
            return Request(probe, is_probe=True)
        confirmed = max(self._passed(confirmed=True), default=0)
        target = max(smallest, self._settings.round_down(min(self._target(confirmed, top), top)))
        if target > confirmed:
            return Request(target)
        answer = self.answer
        return None if answer in self._passed(confirmed=True) else Request(answer)

    @property
    def answer(self) -> int:
        """The size to use, or 0 if none fits."""
        best = max(self._passed(confirmed=True), default=0)
        if best and self.is_bound_by_errors and self.smallest_failure().is_memory and not self._is_near_miss():
            # No figure says where the limit lies, so the headroom comes out of the size.
            spared = self._settings.round_down(best - int(best * self._settings.headroom))
            return max(self._settings.smallest_batch_size, spared)
        return best

    @property
    def is_bound_by_errors(self) -> bool:
        """Whether a larger size failed although the known limit would have allowed it."""
        if not self._failures():
            return False
        failure, guess = self.smallest_failure(), self._guess()
        return failure.tensor_peak_bytes is None and (guess is None or guess >= failure.request.batch_size)

    def smallest_failure(self) -> Outcome:
        return min(self._failures(), key=lambda outcome: outcome.request.batch_size)

    def _is_near_miss(self) -> bool:
        """Whether the smallest failure was against a known limit, which had the headroom in it already."""
        is_capped = self._fragments and self.limit_bytes is not None
        return self._is_confirming or (is_capped and self.smallest_failure().reached_bytes is not None)

    def _failures(self) -> list[Outcome]:
        budget = math.inf if self.budget_bytes is None else self.budget_bytes
        return [o for o in self.outcomes if not o.fits or (o.tensor_peak_bytes or 0) > budget]

    def _top(self) -> int:
        """The largest size that is still in question."""
        failed = (outcome.request.batch_size - 1 for outcome in self._failures())
        return self._settings.round_down(min([self.ceiling, *failed]))

    def _passed(self, *, confirmed: bool) -> list[int]:
        top = self._top()
        requests = (outcome.request for outcome in self.outcomes if outcome.fits)
        return [size for size, is_probe in requests if size <= top and not (confirmed and is_probe)]

    def _next_probe(self, top: int) -> int | None:
        if self._starts_at_ceiling or any(not outcome.request.is_probe for outcome in self.outcomes):
            return None
        done = [outcome.request.batch_size for outcome in self.outcomes]
        if done and self.outcomes[0].trace is None:
            return None
        step = self._settings.multiple_of
        first = max(self._settings.smallest_batch_size, 2)  # one row breaks BatchNorm, and takes other kernels
        tiny = [first + step * steps for steps in _TINY_PROBE_STEPS]
        middle_done = len([size for size in done if size not in tiny])
        guess = min(self._guess() or top, top)
        if not middle_done and len(forecast.comparable(self._traces)) < 3 and len(done) < len(tiny):
            return tiny[len(done)] if tiny[len(done)] <= (guess if len(done) > 1 else top) and first < top else None
        # With fragmentation, the full trials that follow decide anyway.
        if self._fragments or self._is_forecast_confirmed or not self._fitted or middle_done >= 2:
            return None
        if (self._guess() or 0) > _FAR_BEYOND * top:  # then a better forecast would change nothing
            return None
        largest = max(self._passed(confirmed=False), default=0)
        size = max(guess * _MIDDLE_PROBE_SHARES[middle_done], _KERNELS_SETTLE_AT, largest + max(step, 2))
        size = self._settings.round_down(size)
        spent = sum(outcome.request.batch_size for outcome in self.outcomes if outcome.fits)
        return size if size > largest and spent + size <= guess else None

    def _guess(self) -> int | None:
        """The size at which the forecast meets the budget, corrected by how far off it was at the last full trial."""
        model, budget = self.forecast, self.budget_bytes
        if model is None or budget is None:
            return None
        return model.largest_batch_size(budget / self._correction(model))

    def _correction(self, model: Forecast) -> float:
        for outcome in reversed(self.outcomes):
            if outcome.tensor_peak_bytes and not outcome.request.is_probe:
                # Counting fragmentation spares compilations, but may stop short of the very largest size.
                measured = (self._settings.headroom and outcome.needed_bytes) or outcome.tensor_peak_bytes
                return measured / max(model.peak_bytes(outcome.request.batch_size), 1)
        return 1.0

    def _target(self, confirmed: int, top: int) -> float:
        """Where to try next. A value not above `confirmed` ends the search."""
        passed = max(self._passed(confirmed=False), default=0)
        failures, guess = self._failures(), self._guess()
        if not failures and self._starts_at_ceiling:
            return top
        # A forecast that keeps pointing near the same size, and is wrong each time, is no longer followed.
        tried = [size for size, is_probe in (outcome.request for outcome in self.outcomes) if not is_probe]
        is_guided = sum(tried[-1] / 2 < size < tried[-1] * 2 for size in set(tried)) < _GUIDED_TRIALS
        tolerance = self._tolerance()
        if guess is not None and guess <= confirmed * (1 + tolerance) and guess < top + 1 and confirmed:
            return confirmed
        if not failures:
            reach = top if self._fitted and guess is not None else max(passed * _BLIND_GROWTH, 2)
            if guess is not None and is_guided:
                return self._worth_trying(self._replayed_size(min(guess, reach)), confirmed, top, tolerance)
            return min(reach, 2 * passed) if guess is not None else reach
        if guess is not None and guess <= top and is_guided:
            return self._worth_trying(self._replayed_size(guess), confirmed, top, tolerance)
        if self._is_near_miss():
            if not confirmed:
                return max(passed, self._replayed_size(self._retreat(top)))
        else:
            tolerance = _BISECTION_TOLERANCE
        if passed and top <= passed * (1 + tolerance):
            return passed
        middle = math.sqrt(passed * (top + 1)) if passed else (top + 1) / 2
        return max(middle, passed + self._settings.multiple_of)

    def _tolerance(self) -> float:
        """The gain in size that is not worth another trial."""
        if not (self._is_confirming or (self._fragments and self._settings.headroom)):
            return 0.015
        return 0.1 if self._is_compiled() else 0.04

    def _is_compiled(self) -> bool:
        return any(outcome.needed_bytes for outcome in self.outcomes)

    @staticmethod
    def _worth_trying(batch_size: int, confirmed: int, top: int, tolerance: float) -> int:
        return batch_size if batch_size == top or batch_size > confirmed * (1 + tolerance) else confirmed

    def _retreat(self, top: int) -> int:
        """A size below one that only just failed: lower each time, and no more than the allocator reached."""
        failed = sum(not outcome.request.is_probe for outcome in self._failures())
        size = int((top + 1) * max(0.5, 1 - _FIRST_RETREAT * 2 ** (failed - 1)))
        model, reached = self.forecast, self.smallest_failure().reached_bytes
        if model is not None and reached is not None:
            size = min(size, max(model.largest_batch_size(reached), size // 2))
        return size

    def _replayed_size(self, batch_size: int) -> int:
        """The first size from here down whose allocations can be replayed. If none can, the size itself."""
        model, budget = self._fitted, self.budget_bytes
        if not self._fragments or model is None or budget is None or abs(self._correction(model) - 1) > 0.05:
            return batch_size
        if self._is_compiled():  # the moves are those of the uncompiled step
            return batch_size
        size = self._settings.round_down(batch_size)
        for replays in range(_MOST_REPLAYS):
            if size < self._settings.smallest_batch_size:
                break
            if (size, budget) not in self._replayed:
                # Training has the headroom too. With it the cache is flushed later, which can turn out worse.
                caps = sorted({budget, self.limit_bytes or budget})
                self._replayed[size, budget] = all(self._replay(model, size, cap) for cap in caps)
            if self._replayed[size, budget]:
                return size
            size = self._settings.round_down(size - max(1, size * _REPLAY_STEP * (1 + replays // 8)))
        return batch_size
