"""One search from start to finish, which leaves everything as it was however it ends."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autobatch.data.sources import ScanOptions, source_of
from autobatch.errors import InvalidArgumentError
from autobatch.memory.backends import memory_of
from autobatch.memory.device import DeviceMemory
from autobatch.parallel.model import WrappedModel
from autobatch.parallel.ranks import OneRank, current_ranks
from autobatch.recovery.cleanup import clean_up
from autobatch.recovery.oom import Cause, cause_of
from autobatch.recovery.reachable import tensors_near
from autobatch.recovery.snapshot import Snapshot
from autobatch.report import Report
from autobatch.search.agreement import warm_up
from autobatch.search.findings import nothing_fits
from autobatch.search.progress import display
from autobatch.search.stages import Stages
from autobatch.search.trial import TrialRunner
from autobatch.search.workload import Workload
from autobatch.settings import SearchSettings

logger = logging.getLogger("autobatch")


def search(
    model: WrappedModel, loader: Any, workload: Workload, settings: SearchSettings, lengths: Sequence[int] | None
) -> Report:
    """Collective, if there is a process group."""
    model.check_parallelism()
    memory, ranks = memory_of(model.device()), current_ranks()
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_told_to_peers(ranks, model, memory))
        shown = stack.enter_context(display(settings.progress if ranks.rank == 0 else False))
        model.initialize()
        if ranks.world_size > 1:
            warm_up(model, memory.device)
        roots = [*workload.optimizers, workload.step, loader]
        snapshot = stack.enter_context(closing(Snapshot(model, memory.device, roots)))
        stack.enter_context(_restored(model, memory, snapshot))
        stack.enter_context(_told_to_peers(ranks, model, memory))  # again: peers must be stopped before the reset
        source = source_of(loader, ScanOptions(settings.scan_seconds, lengths, shown.scanning))
        if source.count < settings.smallest_batch_size:
            raise InvalidArgumentError(
                f"The loader has {source.count} samples, but min_batch_size={settings.min_batch_size} and "
                f"multiple_of={settings.multiple_of} ask for at least {settings.smallest_batch_size}."
            )
        snapshot.free_gradients()
        runner = TrialRunner(model, memory, workload, source, snapshot)
        runner.rewind(after_failure=False)
        memory.take_stock([*snapshot.tensors(), *tensors_near([loader])], settings.limit_bytes(memory.total_bytes()))
        report = Stages(runner, settings, ranks, shown).run()
        runner.keep_only_graphs_for(report.batch_size)
        shown.finished(report.batch_size)
    if not report.batch_size:
        raise nothing_fits(report)
    logger.info("Batch size %d, limited by %s.", report.batch_size, report.limited_by)
    return report


@contextmanager
def _told_to_peers(ranks: OneRank, model: WrappedModel, memory: DeviceMemory) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        ranks.abandon(error, memory.device, model.process_groups())
        raise


@contextmanager
def _restored(model: WrappedModel, memory: DeviceMemory, snapshot: Snapshot) -> Iterator[None]:
    def put_back() -> None:
        snapshot.restore()
        snapshot.restore_gradients()
        memory.rewind()

    def recover_and_put_back() -> None:
        clean_up(model, snapshot.parameters(), memory)
        put_back()

    try:
        with register_optimizer_step_pre_hook(lambda optimizer, *_: snapshot.adopt(optimizer)):
            yield
    except BaseException as error:
        # On a lost device nothing can be restored, and the error that says so must show.
        with suppress(Exception) if cause_of(error) is Cause.DEVICE_LOST else nullcontext():
            _despite_interrupts(recover_and_put_back)
        raise
    _despite_interrupts(put_back)


def _despite_interrupts(restore: Callable[[], object]) -> None:
    """Finish restoring before Ctrl-C takes effect: half-restored weights would look like any others."""
    try:
        restore()
    except KeyboardInterrupt:
        _despite_interrupts(restore)
        raise
