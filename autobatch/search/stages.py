"""A search from start to finish: the cache, the descent, the ranks' agreement, timing and remedies."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from autobatch.data.sources import ScanOptions, Source, source_of
from autobatch.distributed.coordinator import (
    ALONE,
    Coordinator,
    current_coordinator,
    has_other_ranks,
    warned_if_waiting,
)
from autobatch.distributed.ddp import Ddp
from autobatch.distributed.model import WrappedModel
from autobatch.distributed.substitutes import NeedsOtherRanks
from autobatch.errors import InvalidArgumentError
from autobatch.memory import host
from autobatch.report import Report
from autobatch.search.cache import Cache, key_of
from autobatch.search.constraints import avoid_last_batch_of_one, first_that_passes, largest_divisor
from autobatch.search.datasets import datasets_as_found, loaders_in
from autobatch.search.descent import Answer, descend_alone, limit_of
from autobatch.search.leftovers import Leftovers
from autobatch.search.new_state import put_back_new_state
from autobatch.search.reporting import build_report, nothing_fits
from autobatch.search.session import Session, open_session
from autobatch.search.shortfall import forecast_from_shapes
from autobatch.search.timing import find_fastest
from autobatch.search.together import descend_on_all_ranks, run_together
from autobatch.search.trial import TrialRunner
from autobatch.settings import SearchSettings
from autobatch.state.called import functions_called_by
from autobatch.state.reachable import objects_near
from autobatch.state.variables import SavedVariables
from autobatch.step.undecorated import UndecoratedStep
from autobatch.strategies.offload import offload_activations
from autobatch.strategies.remedies import can_checkpoint, checkpoint_activations
from autobatch.torch_internals import is_fake, is_fake_mode_on

logger = logging.getLogger("autobatch")
_MORE_ROOM = 1.1
_HOST_SHARE_FOR_OFFLOAD = 0.5


def search(step: UndecoratedStep, loader: Any, settings: SearchSettings, lengths: Sequence[int] | None) -> Report:
    """Find the batch size, and leave everything as it was. Collective, if there is a process group."""
    model, ranks = step.model, step.model.data_parallel_size()
    if is_fake_mode_on() or any(map(is_fake, model.parameters())):
        raise InvalidArgumentError(
            "Fake tensors take no memory, so a search cannot measure them. Use autobatch.estimate."
        )
    dividing = settings.sizes_dividing(ranks) if settings.effective_batch_size else []
    step.batches_per_update = min(settings.accumulation_steps, 2)
    variables = None if step.owner is None else SavedVariables(objects_near(step.roots(), is_shallow=True), step.owner)
    functions = [*step.functions(), *functions_called_by(model.module, step.functions())]
    leftovers = Leftovers([*functions, *(each.collate_fn for each in loaders_in(loader))])
    roots, holders = [*step.roots(), *functions, loader], [*functions, step.owner]
    with (
        _coordinated(model, is_local=settings.local) as coordinator,
        datasets_as_found(loader),
        step.optimizer_steps.watching(),
        open_session(model, roots, coordinator, settings.progress, variables, holders=holders) as session,
    ):
        with session.signals.interruptible():
            source = source_of(loader, ScanOptions(settings.scan_seconds, lengths, session.display.scanning))
        if source.count < settings.smallest_batch_size:
            raise InvalidArgumentError(
                f"The loader has {source.count} samples, but min_batch_size={settings.min_batch_size} and "
                f"multiple_of={settings.multiple_of} ask for at least {settings.smallest_batch_size}."
            )
        runner = start_trials(session, step, source, settings, loader)
        if session.state.copy_on_write.tensors and (settings.start or settings.cache):
            # Writes in compiled code are not seen, and a probe runs eagerly.
            with coordinator.local_collectives(), suppress(NeedsOtherRanks):
                runner.run_smallest()
        report = _cached_or_searched(runner, settings, coordinator, dividing)
        with coordinator.local_collectives():
            put_back_new_state(runner)
        runner.keep_only_graphs_for(report.batch_size)
        session.display.finished(report.batch_size)
        leftovers.note_tensors(session.state)
    leftovers.warn()
    if not report.batch_size:
        raise nothing_fits(report)
    if step.lacks_backward or step.lacks_update:
        logger.warning(step.notes()[0])
    logger.info("Batch size %d, limited by %s.", report.batch_size, report.limited_by)
    return report


@contextmanager
def _coordinated(model: WrappedModel, *, is_local: bool) -> Iterator[Coordinator]:
    if not has_other_ranks():
        yield ALONE
    elif is_local:
        if any(hasattr(each.root, "sharding_strategy") for each in model.wrappers):
            raise InvalidArgumentError("local=True cannot reset an FSDP1 model on one rank alone. Search on all ranks.")
        with ExitStack() as stack:
            for ddp in [each for each in model.wrappers if isinstance(each, Ddp)]:
                stack.enter_context(ddp.left_alone())
                model.wrappers.remove(ddp)
            stack.enter_context(ALONE.local_collectives())
            yield ALONE
    else:
        model.check_parallelism()
        advice = "A search must be called on every rank. To search on this one alone, pass local=True."
        coordinator = current_coordinator(advice)
        with warned_if_waiting(advice):
            coordinator.all_reduce_max()
        coordinator.warm_up(model)
        yield coordinator


def start_trials(
    session: Session, step: UndecoratedStep, source: Source, settings: SearchSettings, data: object
) -> TrialRunner:
    """Bring memory to the level from which every trial starts."""
    state, memory = session.state, step.model.memory
    state.free_gradients()
    step.model.reset()
    state.restore()
    session.between_trials()
    known = [*state.tensors(), *(thing for thing in objects_near([data]) if isinstance(thing, torch.Tensor))]
    memory.collect_if_needed(known, settings.limit_bytes(memory.total_bytes()))
    return TrialRunner(session, step, source, settings.smallest_batch_size)


def _cached_or_searched(
    runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator, dividing: list[int]
) -> Report:
    cache = None
    if settings.cache is not None:
        if coordinator.rank == 0:  # only one rank needs the file, and it decides for all
            cache = Cache(settings.cache, key_of(runner, settings, coordinator.world_size))
        if (
            confirmed := _confirm_cached(_allowed(cache, runner, settings, dividing), runner, settings, coordinator)
        ) is not None:
            return confirmed
    answer = (
        largest_divisor(runner, settings, coordinator, dividing)
        if dividing
        else descend_on_all_ranks(runner, settings, coordinator)
    )
    rates: dict[int, float] = {}
    if answer.batch_size and settings.objective == "fastest":
        fastest, rates = find_fastest(runner, settings, answer, coordinator)
        answer = replace(answer, batch_size=fastest, limited_by="speed") if fastest < answer.batch_size else answer
        if dividing and answer.batch_size not in dividing:
            answer = first_that_passes(runner, settings, coordinator, answer, dividing)
    if answer.batch_size:
        answer = avoid_last_batch_of_one(runner, settings, coordinator, answer, dividing)
    elif answer.limited_by != "other_rank" and not (answer.forecast and len(answer.forecast.moves)):
        answer = replace(answer, forecast=forecast_from_shapes(runner, settings) or answer.forecast)
    report = build_report(runner, settings, answer, rates, coordinator.count_sharing(runner.memory.identity()))
    if settings.try_remedies and runner.step.is_training:
        report = report.model_copy(update={"remedies": _try_remedies(report, runner, settings, coordinator)})
    if cache is not None and report.batch_size:
        cache.write(report)
    return report


def _allowed(cache: Cache | None, runner: TrialRunner, settings: SearchSettings, dividing: list[int]) -> Report | None:
    """The cache's report, unless its size is one that this search could not have given."""
    if cache is None or (stored := cache.read()) is None:
        return None
    source, size = runner.source, stored.batch_size
    most = min(
        filter(
            None,
            (
                settings.max_batch_size,
                settings.start,
                source.count if source.is_count_known or not settings.max_batch_size else None,
            ),
        )
    )
    if (
        size in (dividing or range(settings.smallest_batch_size, most + 1, settings.multiple_of))
        and stored.accumulation_steps > 0
    ):
        return stored
    logger.warning(
        "The cache at %s has the size %d, which the keywords do not allow. It is ignored.", settings.cache, size
    )
    return None


def _confirm_cached(
    stored: Report | None, runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator
) -> Report | None:
    """The cache's answer, if one trial of it passes, and there is no more room than there was."""
    limit, runner.measurements = limit_of(runner, settings), []
    if stored and stored.limit_bytes and limit and stored.limited_by in ("device_memory", "host_memory"):
        # On a CPU, a limit that nothing reports shows only on being tested.
        tested = runner.memory.tested_limit_bytes(int(stored.limit_bytes * _MORE_ROOM) + 1)
        stored = None if tested and tested > stored.limit_bytes * _MORE_ROOM else stored
    batch_size, steps = coordinator.all_reduce_max(
        *((stored.batch_size, stored.accumulation_steps) if stored else (0, 0))
    )
    runner.step.batches_per_update = min(steps or settings.accumulation_steps, 2)
    if not batch_size or run_together(runner, settings, limit, batch_size, coordinator).failure is not None:
        return None
    has_shrunk = stored is not None and _needs_less_now(stored, runner.measurements[0].usage.peak_bytes)
    if coordinator.all_reduce_max(has_shrunk or not runner.measurements[0].fits)[0]:
        return None
    report = stored or build_report(runner, settings, Answer(batch_size, "other_rank", limit), {}, 1)
    note = f"The size is from the cache at {settings.cache}, and was confirmed by running it."
    trials = [each.as_trial() for each in runner.measurements]
    return report.model_copy(update={"trials": trials, "notes": [*report.notes, note]})


def _needs_less_now(stored: Report, peak_bytes: int | None) -> bool:
    """The key misses what a flag decides, such as activation checkpointing or autocast inside the step."""
    before = [each.peak_bytes for each in stored.trials if each.batch_size == stored.batch_size and each.peak_bytes]
    could_grow = stored.limited_by not in ("data", "default_ceiling", "max_batch_size", "start")
    return could_grow and peak_bytes is not None and peak_bytes * _MORE_ROOM < min(before, default=0)


def _try_remedies(
    report: Report, runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator
) -> dict[str, int]:
    def size_with(remedy: Callable[[], AbstractContextManager[object]], most: int | None) -> int:
        runner.keep_only_graphs_for(0)
        runner.remedy = remedy
        own = descend_alone(runner, settings.model_copy(update={"start": None, "max_batch_size": most}), coordinator)
        runner.keep_only_graphs_for(0)
        return -coordinator.all_reduce_max(-own.batch_size)[0]

    model, sizes = runner.model.module, {}
    if can_checkpoint(model):
        sizes["checkpoint_activations"] = size_with(lambda: checkpoint_activations(model), settings.max_batch_size)
    if runner.memory.device.type != "cpu":  # nothing would raise when the host ran out, so the size is bounded
        sample_bytes = max(report.breakdown.activations_bytes / max(report.batch_size, 1), 1)
        most = max(int(host.own_share_bytes() * _HOST_SHARE_FOR_OFFLOAD / sample_bytes), settings.smallest_batch_size)
        sizes["offload_activations"] = size_with(offload_activations, min(most, settings.max_batch_size or most))
    return sizes
