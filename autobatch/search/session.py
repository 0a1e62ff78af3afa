"""The setting in which trials run, which leaves everything as it was however they end."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autobatch.distributed.coordinator import Coordinator
from autobatch.distributed.model import WrappedModel
from autobatch.errors import AutobatchError
from autobatch.recovery.cleanup import clean_up
from autobatch.recovery.compilation import garbage_collection_paused
from autobatch.recovery.oom import Cause, cause_of
from autobatch.recovery.signals import HeldSignals
from autobatch.search.progress import Display, display
from autobatch.state.held import HeldTensors
from autobatch.state.inventory import Inventory
from autobatch.state.objects import SavedObjects
from autobatch.state.optimizers import parameters_of
from autobatch.state.saved import SavedState
from autobatch.state.variables import SavedVariables

# Memory limits, the profiler and the random generators are the whole process's, so searches in threads take turns.
_one_at_a_time = threading.RLock()


@dataclass
class Session:
    """The user's saved state, the held signals and the progress display, for as long as trials go on."""

    state: SavedState
    signals: HeldSignals
    display: Display

    def between_trials(self) -> None:
        """With the state restored, let a signal's handler run. It may well save a checkpoint."""
        if self.signals.are_pending:
            self.state.restore(with_gradients=True)
            self.signals.deliver()
            self.state.model.reset()
            self.state.free_gradients()
            self.state.restore()
        self.state.model.memory.rewind()


@contextmanager
def open_session(
    model: WrappedModel,
    roots: Iterable[object],
    coordinator: Coordinator,
    progress: bool | None = False,
    variables: SavedVariables | None = None,
    save_objects: Callable[[Inventory], SavedObjects] = SavedObjects,
    holders: Iterable[object] = (),
) -> Iterator[Session]:
    """Save all that can be reached from `roots`, and restore it at the end. An error here is raised on every rank.

    Of plain objects, those that the modules hold are saved, unless `save_objects` saves others. So are the
    tensors below them and below `holders`.
    """
    with ExitStack() as stack:
        stack.enter_context(_one_at_a_time)
        signals = stack.enter_context(HeldSignals())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(garbage_collection_paused())
        stack.enter_context(_raised_on_all_ranks(coordinator, model))
        shown = stack.enter_context(display(progress if coordinator.rank == 0 else False))
        model.initialize()
        inventory = Inventory(model, roots)
        objects, held = save_objects(inventory), HeldTensors(inventory, holders)
        state = SavedState(inventory, is_deep=True, variables=variables, objects=objects, held=held)
        stack.enter_context(closing(state))
        stack.enter_context(_restored(state))
        stack.enter_context(_adopting_optimizers(state))
        stack.enter_context(_raised_on_all_ranks(coordinator, model))  # again: peers must be stopped before the reset
        yield Session(state, signals, shown)


@contextmanager
def _raised_on_all_ranks(coordinator: Coordinator, model: WrappedModel) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        coordinator.abandon(error, model)
        raise


def _adopting_optimizers(state: SavedState) -> torch.utils.hooks.RemovableHandle:
    """Save each optimizer that the step turns out to use. Those of other threads' models are not ours to rewind."""
    thread, own = threading.get_ident(), set(map(id, state.parameters()))

    def adopt(optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() == thread or not own.isdisjoint(map(id, parameters_of([optimizer]))):
            state.adopt(optimizer)

    return register_optimizer_step_pre_hook(adopt)


@contextmanager
def _restored(state: SavedState) -> Iterator[None]:
    samples = state.copy_on_write.samples()
    try:
        yield
    except BaseException as error:
        # On a lost device nothing can be restored, and the error that says so must show.
        with suppress(Exception) if cause_of(error) is Cause.DEVICE_LOST else nullcontext():
            clean_up(state.model, state.parameters())
            state.restore(with_gradients=True)
            state.model.memory.rewind()
        raise
    state.restore(with_gradients=True)
    state.model.memory.rewind()
    if lost := state.copy_on_write.lost(samples):
        raise AutobatchError(
            f"The step changed {state.inventory.name_of(lost[0])} in a way that torch's dispatcher did not show, such "
            "as a custom kernel. Large frozen tensors are backed up only when a write is seen, so it now holds a "
            "trial's values: load it again, and search with a step that leaves it alone."
        )
