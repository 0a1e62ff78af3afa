"""State that a step makes at its first call, such as a moving average that starts as `None`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import Tensor, UntypedStorage
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from autobatch.data.structure import tensors_in
from autobatch.errors import AutobatchError
from autobatch.memory.storages import storages_of, tensors_among
from autobatch.patching import patched
from autobatch.search.trial import TrialRunner
from autobatch.state.held import Holder
from autobatch.state.reachable import objects_near
from autobatch.state.rng import is_generator
from autobatch.torch_internals import EagerOperatorMode

# Like generators, these are never kept as a log. The hook behind a new handle is removed after each trial.
_ALWAYS_STATE = (LRScheduler, GradScaler, RemovableHandle)


class _StepFailed(AutobatchError):
    """Stands for the step's own error, so that one from a signal's handler is not suppressed with it."""


def put_back_new_state(runner: TrialRunner) -> None:
    """Where trials have left new tensors, run another probe. What it uses is state, and the rest is a log."""
    state, in_question = runner.state, dict[Holder, set[UntypedStorage]]()
    holders = [each for each in (state.held.holders if state.held else ()) if each.is_state is None]
    for holder in holders:
        if not (gained := holder.gained()):
            continue
        if any(isinstance(each, _ALWAYS_STATE) or is_generator(type(each)) for each in gained):
            holder.is_state = True
        elif tensors := [each for each in objects_near(gained) if isinstance(each, Tensor)]:
            in_question[holder] = set(storages_of(tensors))
    if in_question:
        known = storages_of([*state.tensors(), *(tensor for each in holders for tensor in each.versions.tensors)])
        unused = _unused(runner, set().union(*in_question.values()).difference(known)).union(known)
        for holder, storages in in_question.items():
            holder.is_state = not storages <= unused
    if any(each.is_state for each in holders):
        state.restore()


def _unused(runner: TrialRunner, storages: set[UntypedStorage]) -> set[UntypedStorage]:
    """Those that no operator of a probe takes. None of them if the probe fails, since any may be the cause."""
    run_step, unused, has_run = runner.run_step, set(storages), False

    def watched_step(batch: Any, batch_size: int) -> None:
        data = set(storages_of(tensors_in(batch)))  # a batch in a log may be a view of the same memory

        def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if not getattr(operator, "is_view", False):
                unused.difference_update(set(storages_of(tensors_among((args, kwargs)))) - data)
            return operator(*args, **kwargs)

        try:
            with EagerOperatorMode(run):
                run_step(batch, batch_size)
        except Exception as error:
            raise _StepFailed from error

    with suppress(_StepFailed), patched(runner, "run_step", watched_step):
        has_run = runner.run_smallest().fits
    runner.measurements.pop()
    return unused if has_run else set()
