"""Steps whose cost is random, as with multi-scale resizing: finding the dearest draw, for every trial to repeat."""

from __future__ import annotations

from autobatch.search.trial import Measurement, TrialRunner
from autobatch.state.rng import Restore

_DRAWS_TO_NOTICE, _DRAWS = 8, 48


def fix_dearest_draw(runner: TrialRunner, first: Measurement) -> bool:
    """Repeat the first probe with other random numbers. Returns whether its cost varied."""
    costs: list[tuple[float, Restore]] = []
    # The first draw is made again too: its own probe did not set the generators, and may have filled caches.
    before: Restore | None = runner.state.restore_generators
    while before is not None and len(costs) < (_DRAWS if _varies(costs) else _DRAWS_TO_NOTICE):
        runner.before_draw = before
        last = runner.run(Measurement(first.request))
        runner.measurements.pop()
        costs.append((_cost(last), before))
        before = last.generators_after
    runner.before_draw = max(costs, key=lambda each: each[0])[1] if _varies(costs) else None
    if runner.before_draw is not None:
        runner.notes.append(
            f"The step's memory depends on random numbers, so trials used the dearest of {len(costs)} draws. A rarer "
            "one may need more: let autobatch.train_step guard the step."
        )
    return runner.before_draw is not None


def _varies(costs: list[tuple[float, Restore]]) -> bool:
    return len({cost for cost, _ in costs}) > 1


def _cost(measurement: Measurement) -> float:
    """All that was allocated, since at so small a size the peak is the optimizer's."""
    trace = measurement.usage.trace
    if measurement.failure is not None or trace is None:
        return measurement.usage.peak_bytes or 0 if measurement.failure is None else float("inf")
    return sum(event.nbytes for event in trace.events if event.nbytes > 0)
