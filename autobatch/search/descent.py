"""The search's loop on one rank: run what the controller asks for, and tell it the outcome."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autobatch.distributed.coordinator import Coordinator
from autobatch.memory import host
from autobatch.memory.forecast import Curve, Forecast
from autobatch.recovery.oom import Cause
from autobatch.search.controller import Controller, Outcome, Request
from autobatch.search.draws import fix_dearest_draw
from autobatch.search.new_state import put_back_new_state
from autobatch.search.trial import Measurement, TrialRunner
from autobatch.settings import SearchSettings

# Beside those that workers have prefetched: the batch in use, and the samples and result of the one being collated.
_BATCHES_IN_HAND = 3
MEMORY_LIMITS = ("memory_limit", "device_memory", "host_memory", "out_of_memory")


@dataclass(frozen=True)
class Answer:
    """The largest size that fits, or 0, and what is known about why."""

    batch_size: int
    limited_by: str
    limit_bytes: int | None
    forecast: Forecast | None = None
    reached_bytes: int | None = None  # at the smallest size tried, if the allocator refused it
    tightest_rank: int | None = None


def limit_of(runner: TrialRunner, settings: SearchSettings, wanted_bytes: int | None = None) -> int | None:
    """The lower of the user's limit and the device's, which is first tested up to `wanted_bytes`."""
    memory = runner.memory
    devices = memory.limit_bytes() if wanted_bytes is None else memory.tested_limit_bytes(wanted_bytes)
    limits = (devices, settings.limit_bytes(memory.total_bytes()))
    return min((limit for limit in limits if limit is not None), default=None)


def descend_alone(runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator) -> Answer:
    descent = Descent(runner, settings)
    with coordinator.local_collectives():
        descent.run()
    return descent.answer()


class Descent:
    """One rank's way to its own answer."""

    def __init__(self, runner: TrialRunner, settings: SearchSettings) -> None:
        runner.measurements, memory = [], runner.memory
        self.runner, self.settings, self._ceilings = runner, settings, ceilings_of(runner, settings)
        ceiling, limit = min(self._ceilings.values()), limit_of(runner, settings)
        self.controller = Controller(
            settings, ceiling, limit, fragments=memory.fragments, replay=memory.replay_allocations
        )

    def run(self, *, stops_at_forecast: bool = False) -> Measurement | None:
        """With `stops_at_forecast`, a full trial that the forecast vouches for is returned instead of run."""
        runner = self.runner
        while (measurement := _next_measurement(runner, self.settings, self.controller)) is not None:
            if stops_at_forecast and measurement.first_step_size:
                return measurement
            runner.run(measurement)
            put_back_new_state(runner)
            is_first = not self.controller.outcomes and runner.before_draw is None
            if is_first and measurement.generators_after is not None and fix_dearest_draw(runner, measurement):
                runner.measurements.pop()
            else:
                self.record(measurement)
        return None

    def record(self, measurement: Measurement) -> None:
        runner, settings, controller, ceilings = self.runner, self.settings, self.controller, self._ceilings
        controller.record(_outcome_of(measurement, runner, settings, controller.limit_bytes))
        measurement.usage = replace(measurement.usage, trace=None)
        # Free memory flickers, and once full trials have begun the ceiling must not.
        is_settled = "host_memory" in ceilings and not all(each.request.is_probe for each in controller.outcomes)
        if not is_settled and (ceiling := _host_ceiling(runner, settings, controller.forecast)) is not None:
            ceilings["host_memory"] = ceiling
            controller.ceiling = min(ceilings.values())

    def answer(self) -> Answer:
        controller = self.controller
        reached_bytes = min(controller.outcomes, key=lambda outcome: outcome.request.batch_size).reached_bytes
        limited_by = name_of_limit(self.runner, self.settings, controller, self._ceilings)
        return Answer(controller.answer, limited_by, controller.limit_bytes, controller.forecast, reached_bytes)


def ceilings_of(runner: TrialRunner, settings: SearchSettings) -> dict[str, int]:
    source = runner.source
    ceilings = {} if settings.max_batch_size is None else {"max_batch_size": settings.max_batch_size}
    if source.is_count_known or not ceilings:
        ceilings["data" if source.is_count_known else "default_ceiling"] = source.count
    if settings.start is not None:
        ceilings["start"] = settings.start
    return ceilings


def probe(runner: TrialRunner, settings: SearchSettings) -> Forecast | None:
    """The forecast from tiny batches alone. None if not even those run."""
    ceiling, peak = min(runner.source.count, settings.smallest_batch_size + 7 * settings.multiple_of), 0
    controller = Controller(settings, ceiling, None)
    while (request := controller.next_request()) is not None and (request.is_probe or not controller.outcomes):
        measurement = runner.run(Measurement(Request(request.batch_size, is_probe=True)))
        controller.record(replace(_outcome_of(measurement, runner, settings, None), limit_bytes=None))
        peak = max(peak, controller.outcomes[-1].tensor_peak_bytes or 0)
    return controller.forecast or (Forecast([Curve(peak)]) if peak else None)


def _next_measurement(runner: TrialRunner, settings: SearchSettings, controller: Controller) -> Measurement | None:
    done, model, limit = runner.measurements, controller.forecast, controller.limit_bytes
    if done and done[-1].fits and needs_repeat(runner, done[-1]):
        return repeat_of(done[-1], limit)
    request = controller.next_request()
    if request is not None and model is not None and limit is not None:  # the memory may turn out not to be there
        wanted = min(int(model.peak_bytes(request.batch_size) / (1 - settings.headroom)), limit)
        controller.limit_bytes = limit_of(runner, settings, wanted)
        request = request if controller.limit_bytes == limit else controller.next_request()
    if request is None:
        at_answer = [each for each in done if each.request.batch_size == controller.answer]
        # If later trials dropped the answer's graphs, training will compile them again, so that is tried too.
        has_lost_graphs = runner.memory.fragments and any(each.has_compiled for each in at_answer)
        is_due = has_lost_graphs and at_answer[-1] is not done[-1]
        return Measurement(Request(controller.answer), controller.limit_bytes, is_repeat=True) if is_due else None
    # The probes were first steps, so the forecast vouches for a small first step at its own size, and only there.
    is_vouched = model is not None and not model.carries_samples and all(m.request.is_probe and m.fits for m in done)
    is_small = is_vouched and not request.is_probe and not runner.memory.fragments
    return Measurement(request, controller.budget_bytes, done[0].request.batch_size if is_small else None)


def needs_repeat(runner: TrialRunner, measurement: Measurement) -> bool:
    """Whether the trial compiled, which leaves the allocator's cache as training will not find it."""
    return runner.memory.fragments and measurement.has_compiled and not measurement.is_repeat


def repeat_of(measurement: Measurement, limit_bytes: int | None) -> Measurement:
    """A repeat may use the headroom, as training will, but not the room that garbage takes at each compilation."""
    allowed = None if limit_bytes is None else max(0, limit_bytes - measurement.garbage_bytes)
    return Measurement(measurement.request, allowed, is_repeat=True)


def _outcome_of(measurement: Measurement, runner: TrialRunner, settings: SearchSettings, limit: int | None) -> Outcome:
    request, usage, failure = measurement.request, measurement.usage, measurement.failure
    if failure is None:
        outcome = Outcome(request, measurement.fits, limit_of(runner, settings), usage.tensor_peak_bytes)
        garbage_bytes = (limit or 0) - (measurement.allowed_bytes or 0)
        needed = usage.peak_bytes + garbage_bytes if measurement.is_repeat and usage.peak_bytes else None
        return replace(outcome, trace=usage.trace, needed_bytes=needed)
    reached = None
    if failure.requested_bytes is not None and usage.tensor_peak_bytes is not None:
        reached = usage.tensor_peak_bytes + failure.requested_bytes
    is_memory = failure.cause is not Cause.SIZE_LIMIT
    return Outcome(request, False, limit_of(runner, settings, reached), reached_bytes=reached, is_memory=is_memory)


def _host_ceiling(runner: TrialRunner, settings: SearchSettings, model: Forecast | None) -> int | None:
    """The most samples whose batches fit in host memory, many times over when workers prefetch them."""
    sample_bytes, prefetched = runner.sample_bytes, runner.source.prefetched_batches
    is_host = runner.memory.device.type == "cpu"
    if not sample_bytes or (is_host and not prefetched):
        return None
    room = host.own_share_bytes() * (1 - settings.headroom)
    ceiling = room / (sample_bytes * (prefetched + _BATCHES_IN_HAND))
    if is_host and model is not None:
        with_workers = Forecast([curve.plus(Curve(0, sample_bytes * prefetched)) for curve in model.curves])
        ceiling = with_workers.largest_batch_size(room + (runner.memory.in_use_bytes() or 0))
    if prefetched and (shared := host.shared_memory_bytes()) is not None:
        ceiling = min(ceiling, shared / (sample_bytes * (prefetched + 1)))
    return max(int(ceiling), settings.smallest_batch_size)


def name_of_limit(
    runner: TrialRunner, settings: SearchSettings, controller: Controller, ceilings: dict[str, int]
) -> str:
    name, ceiling = min(ceilings.items(), key=lambda item: item[1])
    if controller.answer == settings.round_down(ceiling):
        return name
    if controller.is_bound_by_errors:
        failure = controller.smallest_failure()
        if not failure.is_memory:
            return "kernel_limit"
        if failure.reached_bytes is None or not runner.memory.fragments:
            return "out_of_memory"
    return name_of_memory_limit(runner, settings, controller.limit_bytes)


def name_of_memory_limit(runner: TrialRunner, settings: SearchSettings, limit_bytes: int | None) -> str:
    if limit_bytes is not None and limit_bytes == settings.limit_bytes(runner.memory.total_bytes()):
        return "memory_limit"
    return "host_memory" if runner.memory.device.type == "cpu" else "device_memory"
