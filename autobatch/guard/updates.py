"""Watching the updates inside an attempt: a custom step's, and those of an optimizer run from a gradient hook."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cached_property

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autobatch.data.micro_batches import Batch
from autobatch.errors import UpdateInterruptedError
from autobatch.state.optimizers import parameters_of
from autobatch.state.saved import SavedState
from autobatch.step.base import Step
from autobatch.strategies.errors import NotExact


class WatchedUpdates:
    """Inside it, updates of the step's parameters are noted, also those that the step does not keep track of."""

    def __init__(self, step: Step, state: SavedState, batch: Batch, *, is_split: bool) -> None:
        self._step, self._state, self._batch, self._is_split = step, state, batch, is_split
        self._made_before, self._stack = batch.updates_made, ExitStack()
        self._optimizer_name: str | None = None
        self._has_unskippable_update = False

    def __enter__(self) -> None:
        self._stack.enter_context(register_optimizer_step_pre_hook(self._note))
        self._stack.enter_context(self._step.recording_updates(self._state))

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _note(self, optimizer: Optimizer, *_: object) -> None:
        is_own = not self._step.is_atomic and any(optimizer is each for each in self._step.optimizers)
        if is_own and not self._step.is_updating:  # called through a reference that was taken before the step
            self._step.begin_update(optimizer)
            self._has_unskippable_update = True
        if is_own or self._parameter_ids.isdisjoint(map(id, parameters_of([optimizer]))):
            return
        if self._is_split:
            raise NotExact("an optimizer steps during the backward pass, which must be once for each batch")
        self._optimizer_name = type(optimizer).__name__
        self._state.begin_update(optimizer)

    @cached_property
    def _parameter_ids(self) -> set[int]:
        return set(map(id, self._state.parameters()))

    def standing_after_failure(self, message: str) -> list[Optimizer]:
        """The optimizers whose updates were not undone. The retry will skip those, and make the others again."""
        if self._optimizer_name is not None:
            raise UpdateInterruptedError(
                f"Memory ran out after {self._optimizer_name} had stepped inside the step, as from a gradient hook or "
                "because the step creates it. That cannot be undone, so only some weights may be updated: reload the "
                "last checkpoint. Give the optimizer to the decorator instead, or use a smaller batch. The error was: "
                f"{message}"
            )
        if self._state.updates is not None and (standing := self._state.updates.standing):
            if self._has_unskippable_update:
                raise UpdateInterruptedError(
                    "Memory ran out after an update that was called through a saved reference, as with "
                    "torch.compile(optimizer.step). A retry would make it again, so this batch is left half done. Call "
                    "optimizer.step() itself, also inside a compiled function, or pass exact=True to have the update "
                    f"undone. The error was: {message}"
                )
            return standing
        self._batch.updates_made = self._made_before
        return []
