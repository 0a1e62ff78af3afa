"""The search on several ranks: from each one's own trials to a size that has run with real collectives."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from autobatch.distributed.coordinator import Coordinator
from autobatch.distributed.substitutes import NeedsOtherRanks
from autobatch.search.controller import Controller, Outcome, Request
from autobatch.search.descent import (
    MEMORY_LIMITS,
    Answer,
    Descent,
    ceilings_of,
    descend_alone,
    limit_of,
    name_of_limit,
    name_of_memory_limit,
    needs_repeat,
    repeat_of,
)
from autobatch.search.trial import Measurement, TrialRunner
from autobatch.settings import SearchSettings


def descend_on_all_ranks(runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator) -> Answer:
    """The largest size that fits everywhere. Collective."""
    if coordinator.world_size == 1:
        return descend_alone(runner, settings, coordinator)
    descent, own, forecast_trial = Descent(runner, settings), None, None
    with suppress(NeedsOtherRanks), coordinator.local_collectives():
        # FSDP's real collectives take memory that no probe has seen, so there the forecast is never trusted.
        forecast_trial = descent.run(stops_at_forecast=not runner.model.is_sharded)
        own = None if forecast_trial else descent.answer()
    if (answer := _run_forecast_together(descent, forecast_trial, coordinator)) is not None:
        return answer
    if forecast_trial:
        with suppress(NeedsOtherRanks), coordinator.local_collectives():
            descent.run()
            own = descent.answer()
    if coordinator.all_reduce_max(own is None)[0] or own is None:
        runner.measurements = []
        return descend_together(runner, settings, coordinator)
    return confirm(runner, settings, own, coordinator)


def _run_forecast_together(descent: Descent, own: Measurement | None, coordinator: Coordinator) -> Answer | None:
    """Where every rank trusts its forecast, one trial does for all. None if that did not settle it. Collective."""
    own_size, own_first = (own.request.batch_size, own.first_step_size or 0) if own else (0, 0)
    least_size, most_first, least_first = coordinator.all_reduce_max(-own_size, own_first, -own_first)
    if not (size := -least_size) or most_first != -least_first:
        return None
    controller, first = descent.controller, min(own_first, size)
    trial = run_together(
        descent.runner, descent.settings, controller.limit_bytes, size, coordinator, first_step_size=first
    )
    # A peak over the budget proves nothing here, because the profiler misses what gloo's threads free.
    if trial.fits or (trial.failure is not None and trial.failure.is_own):
        descent.record(trial)
    is_tightest = trial.fits and controller.next_request() is None and controller.answer == size
    is_unfit, from_last = coordinator.all_reduce_max(
        not trial.fits, is_tightest * (coordinator.world_size - coordinator.rank)
    )
    if is_unfit or not from_last:
        return None
    answer = replace(descent.answer(), batch_size=size, tightest_rank=coordinator.world_size - from_last)
    return answer if is_tightest else replace(answer, limited_by="other_rank")


def descend_together(runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator) -> Answer:
    """Bisect with real collectives, for a step that cannot run on one rank alone. Collective."""
    ceilings, limit = ceilings_of(runner, settings), limit_of(runner, settings)
    controller = Controller(settings, -coordinator.all_reduce_max(-min(ceilings.values()))[0], None)
    while (request := controller.next_request()) is not None:
        fits = run_together(runner, settings, limit, request.batch_size, coordinator).fits
        controller.record(Outcome(Request(request.batch_size), not coordinator.all_reduce_max(not fits)[0], None))
    return Answer(controller.answer, name_of_limit(runner, settings, controller, ceilings), limit)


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
        limited_by = name_of_memory_limit(runner, settings, own.limit_bytes)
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
    if first.failure is None and coordinator.all_reduce_max(needs_repeat(runner, first))[0]:
        return runner.run(repeat_of(first, limit), coordinator)
    return first
