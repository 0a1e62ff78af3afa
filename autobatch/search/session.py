"""One search from start to finish, which leaves everything as it was however it ends."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autobatch.data.sources import ScanOptions, source_of
from autobatch.errors import InvalidArgumentError
from autobatch.memory.backends import memory_of
from autobatch.memory.device import DeviceMemory
from autobatch.parallel.model import WrappedModel
from autobatch.recovery.cleanup import clean_up
from autobatch.recovery.oom import Cause, cause_of
from autobatch.recovery.snapshot import Snapshot
from autobatch.report import Report
from autobatch.search.descent import Descent
from autobatch.search.findings import nothing_fits, report_of
from autobatch.search.progress import display
from autobatch.search.trial import TrialRunner
from autobatch.search.workload import Workload
from autobatch.settings import SearchSettings

logger = logging.getLogger("autobatch")


def search(
    model: WrappedModel, loader: Any, workload: Workload, settings: SearchSettings, lengths: Sequence[int] | None
) -> Report:
    memory = memory_of(model.device())
    model.initialize()
    with (
        torch.inference_mode(False),
        display(settings.progress) as shown,
        closing(Snapshot(model, memory.device, [*workload.optimizers, workload.step, loader])) as snapshot,
        _restored(model, memory, snapshot),
    ):
        source = source_of(loader, ScanOptions(settings.scan_seconds, lengths, shown.scanning))
        if source.count < settings.smallest_batch_size:
            raise InvalidArgumentError(
                f"The loader has {source.count} samples, but min_batch_size={settings.min_batch_size} and "
                f"multiple_of={settings.multiple_of} ask for at least {settings.smallest_batch_size}."
            )
        snapshot.free_gradients()
        runner = TrialRunner(model, memory, workload, source, snapshot)
        runner.rewind(after_failure=False)
        descent = Descent(runner, settings, shown)
        report = report_of(descent, descent.run())
        if not report.batch_size:
            raise nothing_fits(descent, report)
        shown.finished(report.batch_size)
    logger.info("Batch size %d, limited by %s.", report.batch_size, report.limited_by)
    return report


@contextmanager
def _restored(model: WrappedModel, memory: DeviceMemory, snapshot: Snapshot) -> Iterator[None]:
    def put_back() -> None:
        snapshot.restore()
        snapshot.restore_gradients()
        memory.rewind()

    hook = register_optimizer_step_pre_hook(lambda optimizer, *_: snapshot.adopt(optimizer))
    try:
        yield
    except BaseException as error:
        hook.remove()
        try:
            _despite_interrupts(lambda: (clean_up(model, snapshot.parameters(), memory), put_back()))
        except Exception:
            if cause_of(error) is not Cause.DEVICE_LOST:  # then nothing can be restored, and the cause must show
                raise
        raise
    hook.remove()
    _despite_interrupts(lambda: (model.reset(), put_back()))


def _despite_interrupts(restore: Any) -> None:
    """Finish restoring before Ctrl-C takes effect: half-restored weights would look like any others."""
    try:
        restore()
    except KeyboardInterrupt:
        _despite_interrupts(restore)
        raise
