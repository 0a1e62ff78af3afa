"""The step of `train_step`: a function that returns a loss, followed by backward and the update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import tensors_in
from autobatch.errors import InvalidArgumentError
from autobatch.step.autograd import on_backward
from autobatch.step.base import Step, current_trial
from autobatch.step.losses import loss_of
from autobatch.step.update import Update
from autobatch.step.weights import Weight


class TrainStep(Step):
    """A function that returns a loss. Backward, clipping and the update are run for it."""

    grad_enabled = True

    def __init__(self, function: Callable[..., Any], update: Update, weight: Weight | None) -> None:
        super().__init__(update.model, function, weight)
        self.optimizers, self.accumulates = update.optimizers, not update.optimizers
        self._update, self._is_first = update, True

    def roots(self) -> list[object]:
        return [*super().roots(), self._update.scaler]

    def forward(self, batch: Batch) -> Any:
        if not self._is_first:
            return super().forward(batch)
        with on_backward(_refuse_backward):
            return super().forward(batch)

    def loss_of(self, output: Any) -> Tensor | None:
        loss = loss_of(output)
        if loss is None or loss.numel() != 1 or not loss.requires_grad:
            found = type(output).__name__
            if loss is not None:
                found = f"a tensor of shape {tuple(loss.shape)}" if loss.requires_grad else "a tensor with no gradient"
            raise InvalidArgumentError(
                f"A train_step must return a loss, (loss, extras), an output that has a loss or a mapping of losses, "
                f"but it returned {found}. If it runs its own backward pass, use autobatch.custom_step."
            )
        self._is_first = False
        return loss

    def backward(self, loss: Tensor) -> None:
        self._update.scale(loss).backward()

    def prepare_update(self, *, is_memory_tight: bool = False) -> None:
        self._update.prepare()
        if current_trial.get() is None:
            self._update.check_room(is_memory_tight=is_memory_tight)

    def update(self) -> None:
        self._update.apply() if current_trial.get() is None else self._update.step()

    def inputs_with_gradients(self, batch: Batch) -> list[Tensor]:
        others = tensors_in((batch.args, batch.kwargs)) if batch.args or batch.kwargs else []
        return [tensor for _, tensor in batch.tensors if tensor.requires_grad] + [t for t in others if t.requires_grad]


def _refuse_backward(_: object) -> NoReturn:
    raise InvalidArgumentError(
        "This function runs its own backward pass, which train_step does for it. Return the loss instead, or "
        "decorate it with autobatch.custom_step."
    )
