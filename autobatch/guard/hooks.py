"""Noticing an optimizer that steps during backward, as one run from a gradient hook does."""

from __future__ import annotations

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autobatch.errors import UpdateInterruptedError
from autobatch.state.optimizers import parameters_of
from autobatch.state.saved import SavedState
from autobatch.step.base import Step
from autobatch.strategies.errors import NotExact


class UnknownUpdates:
    """Inside it, notes updates of the step's parameters that the step itself does not keep track of."""

    def __init__(self, step: Step, state: SavedState, *, is_split: bool) -> None:
        self._step, self._state, self._is_split = step, state, is_split
        self._optimizer_name: str | None = None

    def __enter__(self) -> None:
        self._handle = register_optimizer_step_pre_hook(self._note)

    def __exit__(self, *_: object) -> None:
        self._handle.remove()

    def _note(self, optimizer: Optimizer, *_: object) -> None:
        is_tracked = not self._step.is_atomic and any(optimizer is each for each in self._step.optimizers)
        if (
            self._optimizer_name
            or is_tracked
            or set(map(id, self._state.parameters())).isdisjoint(map(id, parameters_of([optimizer])))
        ):
            return
        if self._is_split:
            raise NotExact("an optimizer steps during the backward pass, which must be once for each batch")
        self._optimizer_name = type(optimizer).__name__

    def raise_if_any(self, message: str) -> None:
        if self._optimizer_name is not None:
            raise UpdateInterruptedError(
                f"Memory ran out after {self._optimizer_name} had stepped inside the step, as from a gradient hook. "
                "That cannot be undone, so only some weights are updated: reload the last checkpoint. Give the "
                f"optimizer to the decorator instead, or use a smaller batch. The error was: {message}"
            )
