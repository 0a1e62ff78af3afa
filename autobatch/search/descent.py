"""The search's loops: run what the controller asks for, first on each rank alone and then on all together."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

from autobatch.distributed.coordinator import Coordinator
from autobatch.distributed.substitutes import NeedsOtherRanks
from autobatch.memory import host
from autobatch.memory.forecast import Curve, Forecast
from autobatch.recovery.oom import Cause
from autobatch.search.controller import Controller, Outcome, Request
from autobatch.search.draws import fix_dearest_draw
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


def descend_on_all_ranks(runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator) -> Answer:
    """The largest size that fits everywhere. Collective."""
    if coordinator.world_size == 1:
        return descend_alone(runner, settings, coordinator)
    own = None
    with suppress(NeedsOtherRanks):
        own = descend_alone(runner, settings, coordinator)
    if coordinator.all_reduce_max(own is None)[0] or own is None:
        runner.measurements = []
        return descend_together(runner, settings, coordinator)
    return confirm(runner, settings, own, coordinator)


def descend_alone(runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator) -> Answer:
    runner.measurements = []
    with coordinator.local_collectives():
        return descend(runner, settings)


def descend(runner: TrialRunner, settings: SearchSettings) -> Answer:
    """Find this rank's own answer."""
    memory, ceilings, limit = runner.memory, _ceilings(runner, settings), limit_of(runner, settings)
    controller = Controller(
        settings, min(ceilings.values()), limit, fragments=memory.fragments, replay=memory.replay_allocations
    )
    while (measurement := _next_measurement(runner, settings, controller)) is not None:
        runner.run(measurement)
        is_random = not controller.outcomes and runner.before_draw is None and measurement.generators_after is not None
        if is_random and fix_dearest_draw(runner, measurement):
            runner.measurements.pop()
            continue
        controller.record(_outcome_of(measurement, runner, settings, controller.limit_bytes))
        measurement.usage = replace(measurement.usage, trace=None)
        # Free memory flickers, and once full trials have begun the ceiling must not.
        is_settled = "host_memory" in ceilings and not all(each.request.is_probe for each in controller.outcomes)
        if not is_settled and (ceiling := _host_ceiling(runner, settings, controller.forecast)) is not None:
            ceilings["host_memory"] = ceiling
            controller.ceiling = min(ceilings.values())
    smallest = min(controller.outcomes, key=lambda outcome: outcome.request.batch_size)
    limited_by = _limited_by(runner, settings, controller, ceilings)
    return Answer(controller.answer, limited_by, controller.limit_bytes, controller.forecast, smallest.reached_bytes)


def descend_together(runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator) -> Answer:
    """Bisect with real collectives, for a step that cannot run on one rank alone. Collective."""
    ceilings, limit = _ceilings(runner, settings), limit_of(runner, settings)
    controller = Controller(settings, -coordinator.all_reduce_max(-min(ceilings.values()))[0], None)
    while (request := controller.next_request()) is not None:
        fits = run_together(runner, settings, limit, request.batch_size, coordinator).fits
        controller.record(Outcome(Request(request.batch_size), not coordinator.all_reduce_max(not fits)[0], None))
    return Answer(controller.answer, _limited_by(runner, settings, controller, ceilings), limit)


def _ceilings(runner: TrialRunner, settings: SearchSettings) -> dict[str, int]:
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


def confirm(runner: TrialRunner, settings: SearchSettings, own: Answer, coordinator: Coordinator) -> Answer:
    """The answer for every rank. Trials alone leave out the back end's buffers, so it is run together. Collective."""
    at_answer = [each for each in runner.measurements if each.request == Request(own.batch_size)]
    own_first = (at_answer and at_answer[-1].first_step_size) or 0
    smallest, most_first, least_first = coordinator.all_reduce_max(
        -(own.batch_size * coordinator.world_size + coordinator.rank), own_first, -own_first
    )
    batch_size, tightest_rank = divmod(-smallest, coordinator.world_size)
    # A first step that could be small on every rank alone can be small here too.
    first_step_size = own_first if most_first == -least_first else 0
    controller = Controller(settings, batch_size, None, is_confirming=True)
    while (request := controller.next_request()) is not None:
        size = request.batch_size
        first = min(first_step_size, size) or None
        failure = run_together(runner, settings, own.limit_bytes, size, coordinator, first_step_size=first).failure
        controller.record(Outcome(request, failure is None, None))
        if failure is not None:
            (tightest_rank,) = coordinator.all_reduce_max(coordinator.rank if failure.is_own else -1)
    is_others = tightest_rank != coordinator.rank and controller.answer != own.batch_size
    limited_by = "other_rank" if is_others else own.limited_by
    if controller.answer < own.batch_size and not is_others and limited_by not in MEMORY_LIMITS:
        limited_by = _memory_limit_name(runner, settings, own.limit_bytes)
    return replace(own, batch_size=controller.answer, limited_by=limited_by, tightest_rank=tightest_rank)


def run_together(
    runner: TrialRunner,
    settings: SearchSettings,
    limit: int | None,
    batch_size: int,
    coordinator: Coordinator,
    *,
    first_step_size: int | None = None,
) -> Measurement:
    """One trial with real collectives, and a second if any rank compiled in the first. Collective."""
    first = runner.run(Measurement(Request(batch_size), settings.budget_bytes(limit), first_step_size), coordinator)
    if first.failure is None and coordinator.all_reduce_max(_needs_repeat(runner, first))[0]:
        return runner.run(_repeat_of(first, limit), coordinator)
    return first


def _next_measurement(runner: TrialRunner, settings: SearchSettings, controller: Controller) -> Measurement | None:
    done, model, limit = runner.measurements, controller.forecast, controller.limit_bytes
    if done and done[-1].fits and _needs_repeat(runner, done[-1]):
        return _repeat_of(done[-1], limit)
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


def _needs_repeat(runner: TrialRunner, measurement: Measurement) -> bool:
    """Whether the trial compiled, which leaves the allocator's cache as training will not find it."""
    return runner.memory.fragments and measurement.has_compiled and not measurement.is_repeat


def _repeat_of(measurement: Measurement, limit_bytes: int | None) -> Measurement:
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


def _limited_by(runner: TrialRunner, settings: SearchSettings, controller: Controller, ceilings: dict[str, int]) -> str:
    name, ceiling = min(ceilings.items(), key=lambda item: item[1])
    if controller.answer == settings.round_down(ceiling):
        return name
    if controller.is_bound_by_errors:
        failure = controller.smallest_failure()
        if not failure.is_memory:
            return "kernel_limit"
        if failure.reached_bytes is None or not runner.memory.fragments:
            return "out_of_memory"
    return _memory_limit_name(runner, settings, controller.limit_bytes)


def _memory_limit_name(runner: TrialRunner, settings: SearchSettings, limit_bytes: int | None) -> str:
    if limit_bytes is not None and limit_bytes == settings.limit_bytes(runner.memory.total_bytes()):
        return "memory_limit"
    return "host_memory" if runner.memory.device.type == "cpu" else "device_memory"
