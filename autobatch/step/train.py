"""The step of `train_step`: a function that returns a loss, followed by backward and the update."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import tensors_in
from autobatch.errors import InvalidArgumentError
from autobatch.step.autograd import on_backward
from autobatch.step.base import Step, current_trial
from autobatch.step.update import Update
from autobatch.step.weights import Weighing, Weight

logger = logging.getLogger("autobatch")


class TrainStep(Step):
    """A step whose micro-batches are weighted, so that their gradients add up to the whole batch's."""

    grad_enabled = True

    def __init__(self, function: Callable[..., Any], update: Update, weight: Weight | None) -> None:
        super().__init__(update.model, function)
        self.optimizers, self.accumulates = update.optimizers, not update.optimizers
        self._update, self._weighing = update, Weighing(update.model.module, weight)
        self._is_first = True

    def roots(self) -> list[object]:
        return [*super().roots(), self._update.scaler]

    def forward(self, batch: Batch) -> Any:
        if not self._is_first:
            return super().forward(batch)
        with on_backward(_refuse_backward):
            return super().forward(batch)

    def loss_of(self, output: Any, batch: Batch) -> Tensor | None:
        loss = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            found = type(loss).__name__
            if isinstance(loss, Tensor):
                found = f"a tensor of shape {tuple(loss.shape)}" if loss.requires_grad else "a tensor with no gradient"
            raise InvalidArgumentError(
                f"A train_step must return its mean loss, or (loss, extras), but it returned {found}. If it runs its "
                "own backward pass, use autobatch.custom_step."
            )
        if (self._is_first or batch.is_part) and current_trial.get() is None:
            try:
                self._weighing.check(batch.data, loss)
            except InvalidArgumentError as error:
                if batch.is_part:
                    raise
                self.warn_or_raise(error)
            self._is_first = False
        return loss

    def backward(self, loss: Tensor) -> None:
        self._update.scale(loss).backward()

    def shares(self, micro_batches: list[Batch]) -> list[float]:
        return self._weighing.shares(micro_batches)

    def join(self, outputs: list[Any], micro_batches: list[Batch], shares: list[float]) -> Any:
        losses = [output[0] if isinstance(output, tuple) else output for output in outputs]
        loss = torch.stack([loss * share for loss, share in zip(losses, shares, strict=True) if share]).sum(0)
        if not isinstance(outputs[0], tuple):
            return loss
        means = [share / sum(shares) for share in shares]
        columns = list(zip(*outputs, strict=True))[1:]
        return loss, *(Step.join(self, list(column), micro_batches, means) for column in columns)

    def prepare_update(self, *, is_memory_tight: bool = False) -> None:
        self._update.prepare()
        if current_trial.get() is None:
            self._update.check_room(is_memory_tight=is_memory_tight)

    def update(self) -> None:
        self._update.apply() if current_trial.get() is None else self._update.step()

    def inputs_with_gradients(self, batch: Batch) -> list[Tensor]:
        others = tensors_in((batch.args, batch.kwargs)) if batch.args or batch.kwargs else []
        return [tensor for _, tensor in batch.tensors if tensor.requires_grad] + [t for t in others if t.requires_grad]

    def on_first_split(self, batch: Batch) -> None:
        logger.info("Micro-batches are weighted by: %s.", self._weighing.rule_for(batch.data))


def _refuse_backward(_: object) -> NoReturn:
    raise InvalidArgumentError(
        "This function runs its own backward pass, which train_step does for it. Return the loss instead, or "
        "decorate it with autobatch.custom_step."
    )
