"""One whole step of the user's work: forward and, in training, backward and the update."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.errors import InvalidArgumentError
from autobatch.parallel.model import unwrapped
from autobatch.recovery.backward import is_second_backward, on_backward
from autobatch.recovery.optimizers import needs_closure
from autobatch.search.calls import InferredStep, LightningStep, LossFunction, is_lightning_module, loss_in


class Workload:
    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        *,
        step: Callable[[Any], Any] | None,
        loss_fn: LossFunction | None,
        optimizers: list[Optimizer],
        is_training: bool,
    ) -> None:
        for name, function in (("step", step), ("loss_fn", loss_fn)):
            if function is not None and not callable(function):
                raise InvalidArgumentError(f"{name} must be a function, not {type(function).__name__}.")
        if step is not None and loss_fn is not None:
            raise InvalidArgumentError("Pass step= or loss_fn=, not both: a step computes its own loss.")
        self.is_training = is_training
        self.optimizers = optimizers if is_training else []
        self._model, self._loss_fn = model, loss_fn
        self._is_inferred = step is None
        if step is None and loss_fn is None and is_lightning_module(model):
            step = LightningStep(model, device, is_training=is_training)
        self.step = step or InferredStep(model, loss_fn, device, is_training=is_training)
        self._runs_own_backward = False
        self._assumed_adamw = self.has_own_optimizer = False
        # Made anew for each trial, so that each starts with no state.
        self.own_optimizers: list[Optimizer] = []

    def begin(self) -> None:
        """Prepare for a trial. The snapshot undoes this."""
        self.own_optimizers = []
        if not self.is_training:
            self._model.eval()
        elif not self._model.training:  # otherwise the user may have frozen some modules' statistics
            self._model.train()

    def run(self, batch: Any) -> None:
        run_unsplit = getattr(self.step, "_run_unsplit", None)  # a decorated step, which must not recover by itself
        with torch.set_grad_enabled(self.is_training):
            if run_unsplit is not None:
                needs_update = run_unsplit(batch) and self.is_training
            elif self.is_training:
                needs_update = self._backward(batch) is not None
            else:
                self.step(batch)
                needs_update = False
            if needs_update:
                self._update(batch)
        torch.clear_autocast_cache()

    def _backward(self, batch: Any) -> Tensor | None:
        """Run the step, then backward unless it has. Gives the loss if the update is still to be made."""
        with nullcontext() if self._is_inferred or self._runs_own_backward else on_backward(self._note_backward):
            loss = _loss_of(self.step(batch))
        if self._runs_own_backward or (not self._is_inferred and (loss is None or not loss.requires_grad)):
            return None
        if loss is None or not loss.requires_grad:
            raise InvalidArgumentError(
                "The loss has no gradient: no parameter that it depends on has requires_grad=True. "
                'For inference, pass mode="eval".'
            )
        if loss.numel() != 1:
            raise InvalidArgumentError(
                f"The loss must be one number, but its shape is {tuple(loss.shape)}. Average it."
            )
        try:
            loss.backward()
        except RuntimeError as error:
            if self._is_inferred or not is_second_backward(error) or self.own_optimizers:
                raise
            self._note_backward()  # through torch.autograd.grad
            return None
        return loss.detach()

    def _note_backward(self, _: object = None) -> None:
        self._runs_own_backward = True

    def _update(self, batch: Any) -> None:
        def evaluate() -> Any:
            self._zero_grad()
            return self._backward(batch)

        if not self.optimizers and not self.own_optimizers:
            self.own_optimizers, self.has_own_optimizer = self._default_optimizers(), True
        for optimizer in self.optimizers or self.own_optimizers:
            if needs_closure(optimizer):
                optimizer.step(evaluate)
            else:
                optimizer.step()
        self._zero_grad()

    def _zero_grad(self) -> None:
        for optimizer in self.optimizers or self.own_optimizers:
            optimizer.zero_grad()

    def _default_optimizers(self) -> list[Optimizer]:
        if isinstance(self.step, LightningStep) and (configured := self.step.optimizers()):
            return configured
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        sparse = [p for p in trained if p.grad is not None and p.grad.is_sparse]
        dense = [p for p in trained if p.grad is None or not p.grad.is_sparse]
        self._assumed_adamw = bool(trained)
        kinds = ((torch.optim.AdamW, dense), (torch.optim.SparseAdam, sparse))
        return [kind(parameters, lr=1e-8) for kind, parameters in kinds if parameters]

    def functions(self) -> list[object]:
        """The user's code that a step runs, as far as it is known."""
        hooks = ("forward", "training_step") if self.is_training else ("forward", "validation_step")
        return [self.step, self._loss_fn, *(getattr(type(unwrapped(self._model)), hook, None) for hook in hooks)]

    def notes(self) -> list[str]:
        notes = []
        if self._assumed_adamw:
            notes.append("No optimizer was given, so room is left for AdamW. Pass optimizer= to measure yours.")
        if isinstance(self.step, InferredStep) and self.step.stand_in:
            notes.append(f"The loss was a stand-in, {self.step.stand_in}. Pass loss_fn= or step= to measure yours.")
        return notes


def _loss_of(result: Any) -> Tensor | None:
    if isinstance(result, tuple | list) and result and not hasattr(result, "loss"):
        result = result[0]
    return result if isinstance(result, Tensor) else loss_in(result)
