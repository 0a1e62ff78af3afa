"""Analysing a step for each form of batch, and keeping the results."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import TypeVar

from torch import nn

from autobatch.data.layouts import Layout, structure_of
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import name_of
from autobatch.distributed.coordinator import Coordinator
from autobatch.errors import AutobatchError
from autobatch.guard.kept_analysis import KeptAnalysis
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.guard.saving import StateSaver
from autobatch.memory.storages import storages_of
from autobatch.recovery.attempt import retry_once
from autobatch.recovery.compilation import garbage_collection_paused, uncompiled
from autobatch.recovery.failure import clear_frames
from autobatch.recovery.oom import Cause, cause_of, is_oom
from autobatch.recovery.signals import signals_held
from autobatch.state.saved import SavedState
from autobatch.step.base import Step
from autobatch.strategies.analysis.analyse import analyse
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.analysis.values import Reason
from autobatch.torch_internals import HookTable, backward_hook_tables_of, forward_hooks_of, hook_tables_of_tensor

logger = logging.getLogger("autobatch")
T = TypeVar("T")
_FAILED = "The analysis of this step failed, so it may get a dearer strategy than it needs. Please report this.\n%s"
_FORMS_KEPT = 64


class Analyses:
    """The analyses of one step."""

    def __init__(self, step: Step, saver: StateSaver, policy: MicroBatchPolicy) -> None:
        self._step, self._saver, self._policy = step, saver, policy
        self._entries: dict[object, KeptAnalysis] = {}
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
        entry = self._entries.get(self._key_of(batch))
        return entry.analysis if entry and entry.stands_for(batch, self._policy.stats) else None

    @signals_held()
    @garbage_collection_paused()  # the traces are many objects, which each full collection would walk again
    def make(self, batch: Batch, coordinator: Coordinator, first_layouts: Sequence[Layout] = ()) -> Analysis:
        """Analyse on this rank alone. The model is reset, and everything else is left as it was."""
        self._count += 1
        release, failed = self._step.model.memory.release, Analysis(None, Reason("the analysis failed", False))
        with closing(retry_once(lambda: self._saver.save(batch, on_device=False), release)) as state:
            try:
                retry_once(state.free_gradients, release)
                retry_once(state.model.reset, release)
                with coordinator.local_collectives(), uncompiled(), self._step.frugal():
                    work = partial(analyse, self._step, batch.with_layout(None), state, self._count - 1, first_layouts)
                    # The user's split is followed in any case, and without an analysis a sum would be taken for a mean.
                    analysis = work() if batch.splitter.split else _unless_it_fails(work, failed)()
                analysis.chunkable = _unless_it_fails(analysis.chunkable, {})
                analysis.mixing = _unless_it_fails(analysis.mixing, {})
                self.uncopied = self.uncopied or _name_of_uncopied(state, analysis)
            finally:
                retry_once(lambda: state.restore(with_gradients=True, all_variables=True), release)
        self.unrestored = self.unrestored or state.variables.side_effect
        if analysis.layout is None and batch.splitter.split is None and analysis is not failed:
            return analysis
        return self._keep(analysis, batch)

    def _keep(self, analysis: Analysis, batch: Batch) -> Analysis:
        """Returns the analysis that holds from now on."""
        earlier = self._entries.pop(key := self._key_of(batch), None)
        if len(self._entries) >= _FORMS_KEPT:
            del self._entries[next(iter(self._entries))]
        new = KeptAnalysis.of(analysis, batch, self._policy.stats)
        entry = earlier.followed_by(new, batch) if earlier else new
        self._entries[key], self._modules_key = entry, self._saver.modules_key
        return entry.analysis

    def _key_of(self, batch: Batch) -> object:
        """What can change unseen by the check of each micro-batch: backward, and code that is torch's own."""
        inventory = self._saver.inventory()
        weights = tuple((each.requires_grad, _code_in(hook_tables_of_tensor(each))) for each in inventory.parameters())
        modules = tuple(map(_key_of_module, inventory.modules))
        return structure_of(batch.inputs), weights, modules, self._step.model.has_own_hook_on_each_micro_batch()


def _key_of_module(module: nn.Module) -> object:
    # The operators of torch's own hooks, such as `spectral_norm`'s, count as those of the line that called the module.
    torchs = tuple(kind for kind in map(type, forward_hooks_of(module)) if kind.__module__.startswith("torch."))
    return type(module), module.training, torchs, _code_in(backward_hook_tables_of(module))


def _code_in(tables: list[HookTable]) -> object:
    """The hooks' code and not the hooks, since a step may register them anew in each call."""
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return frozenset(getattr(hook, "__code__", type(hook)) for hook in hooks) if tables else None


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
