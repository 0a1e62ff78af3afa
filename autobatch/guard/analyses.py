"""When a step is analysed: once for each form of batch, and again only when there is a reason to."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

from autobatch.data.differences import differing_rows
from autobatch.data.layouts import structure_of
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import name_of
from autobatch.distributed.coordinator import Coordinator
from autobatch.errors import AutobatchError
from autobatch.guard.saving import StateSaver
from autobatch.memory.storages import storages_of
from autobatch.recovery.attempt import retry_once
from autobatch.recovery.compilation import uncompiled
from autobatch.recovery.failure import clear_frames
from autobatch.recovery.oom import Cause, cause_of, is_oom
from autobatch.state.saved import SavedState
from autobatch.step.base import Step
from autobatch.strategies.analysis.analyse import analyse
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.analysis.values import Reason
from autobatch.torch_internals import gradient_hooks_of, has_backward_hooks

logger = logging.getLogger("autobatch")
T = TypeVar("T")
_FAILED = "The analysis of this step failed, so it may get a dearer strategy than it needs. Please report this.\n%s"
_FORMS_KEPT = 64
# A step that did not add up may come to, as when BatchNorm is frozen. It is looked at again after so many batches.
_FIRST_EXPIRY = 128


@dataclass
class _Entry:
    """An analysis, and for how many more batches a negative one stands."""

    analysis: Analysis
    lifetime: int
    cost: float  # of the batch that was analysed
    uses: int = 0

    def is_expired(self, batch: Batch) -> bool:
        may_fit_now = self.analysis.is_out_of_memory and batch.cost < self.cost
        if self.analysis.reason is not None:
            return self.uses > self.lifetime or may_fit_now
        differing = differing_rows(batch.with_layout(self.analysis.layout)) if self.analysis.unvaried else {}
        return any(map(differing.get, self.analysis.unvaried))


class Analyses:
    """The analyses of one step."""

    def __init__(self, step: Step, saver: StateSaver) -> None:
        self._step, self._saver = step, saver
        self._entries: dict[object, _Entry] = {}
        self._modules_key: object = None
        self.unrestored: str | None = None  # what the step changes, and a failed attempt does not put back
        self.uncopied: str | None = None  # a tensor that it changes in place, and of which no copy is kept
        self._count = 0

    def known(self, batch: Batch) -> Analysis | None:
        """The analysis that holds for this batch, if there is one."""
        if not self._entries:
            return None
        if self._modules_key != self._saver.modules_key:
            self._entries.clear()
        if (entry := self._entries.get(self._key_of(batch))) is None:
            return None
        entry.uses += 1
        layout = entry.analysis.layout
        is_other_layout = layout is not None and batch.rows_under(layout) is None
        return None if is_other_layout or entry.is_expired(batch) else entry.analysis

    def make(self, batch: Batch, coordinator: Coordinator) -> Analysis:
        """Analyse on this rank alone. The model is reset, and everything else is left as it was."""
        self._count += 1
        release, failed = self._step.model.memory.release, Analysis(None, Reason("the analysis failed", False))
        with closing(retry_once(lambda: self._saver.save(batch, on_device=False), release)) as state:
            try:
                retry_once(state.free_gradients, release)
                retry_once(state.model.reset, release)
                with coordinator.local_collectives(), uncompiled(), self._step.frugal():
                    work = partial(analyse, self._step, batch.with_layout(None), state, first_row=self._count - 1)
                    # The user's split is followed in any case, and without an analysis a sum would be taken for a mean.
                    analysis = work() if batch.splitter.split else _unless_it_fails(work, failed)()
                analysis.chunkable = _unless_it_fails(analysis.chunkable, {})
                self.uncopied = self.uncopied or _name_of_uncopied(state, analysis)
            finally:
                retry_once(lambda: state.restore(with_gradients=True, all_variables=True), release)
        self.unrestored = self.unrestored or state.variables.side_effect
        if analysis.layout is not None or batch.splitter.split is not None or analysis is failed:
            earlier = self._entries.pop(key := self._key_of(batch), None)
            if len(self._entries) >= _FORMS_KEPT:
                del self._entries[next(iter(self._entries))]
            if earlier and earlier.analysis.reason is None and earlier.analysis.layout == analysis.layout:
                analysis.unvaried &= earlier.analysis.unvaried  # or values that vary in turn would never settle
            is_expiry = earlier is not None and earlier.uses > earlier.lifetime
            first = 1 if analysis.is_out_of_memory else _FIRST_EXPIRY  # the shortage may pass
            lifetime = max(2 * earlier.lifetime, first) if earlier and is_expiry else first
            self._entries[key] = _Entry(analysis, lifetime, batch.cost)
            self._modules_key = self._saver.modules_key
        return analysis

    def _key_of(self, batch: Batch) -> object:
        """Unfreezing a weight or adding a hook changes what backward runs, which no check of a forward pass shows."""
        inventory = self._saver.inventory()
        weights = tuple((each.requires_grad, gradient_hooks_of(each)) for each in inventory.parameters())
        return structure_of(batch.inputs), weights, tuple(map(has_backward_hooks, inventory.modules))


def _unless_it_fails(work: Callable[[], T], instead: T) -> Callable[[], T]:
    """A fault of the analysis must not end the run, since checkpointing is right without one."""

    @cache
    def result() -> T:
        try:
            return work()
        except Exception as error:
            if isinstance(error, AutobatchError) or is_oom(error) or cause_of(error) is Cause.DEVICE_LOST:
                raise
            logger.warning(_FAILED, traceback.format_exc())
            clear_frames(error)
            return instead

    return result


def _name_of_uncopied(state: SavedState, analysis: Analysis) -> str | None:
    if analysis.hidden_write is not None:
        return name_of(analysis.hidden_write)
    for storage in state.unforeseen_writes()[:1]:
        weights = (each for each in state.parameters() if storage in storages_of([each]))
        return next(map(state.inventory.name_of, weights), f"a tensor of {storage.nbytes()} bytes")
    return None
