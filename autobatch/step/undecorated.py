"""The step that a search runs: the user's `step=` or an inferred call, and whatever it leaves undone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import tensors_in, with_own_containers
from autobatch.distributed.model import WrappedModel, unwrapped
from autobatch.errors import InvalidArgumentError
from autobatch.patching import patched
from autobatch.state.optimizers import needs_closure, parameters_of
from autobatch.step.autograd import on_backward
from autobatch.step.base import Step, current_trial, leave_gradients, runs_later
from autobatch.step.inferred import InferredCall, LightningCall, LossFunction, is_lightning_module
from autobatch.step.losses import loss_of
from autobatch.step.optimizer_steps import OptimizerSteps


class UndecoratedStep(Step):
    """A function that either returns a loss, or is seen to run its own backward pass and so to be the whole step."""

    def __init__(
        self,
        model: WrappedModel,
        step: Callable[[Any], Any] | None,
        *,
        loss_fn: LossFunction | None = None,
        optimizers: list[Optimizer],
        is_training: bool,
    ) -> None:
        for name, function in (("step", step), ("loss_fn", loss_fn)):
            if function is not None and not callable(function):
                raise InvalidArgumentError(f"{name} must be a function, not {type(function).__name__}.")
        if runs_later(step):
            raise InvalidArgumentError(
                "step is a generator or an async function, so calling it runs nothing that could be measured. Pass a "
                "plain function, such as lambda batch: list(step(batch)) or lambda batch: asyncio.run(step(batch))."
            )
        if step is not None and loss_fn is not None:
            raise InvalidArgumentError("Pass step= or loss_fn=, not both: a step computes its own loss.")
        self._loss_fn, self._is_inferred = loss_fn, step is None
        if step is None and loss_fn is None and is_lightning_module(model.module):
            step = LightningCall(model.module, model.device, is_training=is_training)
        super().__init__(model, step or InferredCall(model.module, loss_fn, model.device, is_training=is_training))
        self.is_training = self.grad_enabled = is_training
        self.optimizers = self._given_optimizers = optimizers if is_training else []
        self.is_in_users_loop = True  # and not in a trainer's, which is known to drop each step's outputs
        self.batch_size = 0  # of the trial
        self._has_differentiated = False
        self.optimizer_steps = OptimizerSteps(self.function)
        self.batches_per_update = 1  # 2 stands for any more: the second runs beside the first one's gradients
        self._runs_own_backward = self._assumes_adamw = self.has_default_optimizers = False

    def begin_trial(self) -> None:
        if not self.is_training:
            self.model.module.eval()
        elif not self.model.module.training:  # otherwise the user may have frozen some modules' statistics
            self.model.module.train()

    def end_trial(self) -> None:
        """Drop the default optimizers, so that each trial starts with no state."""
        self.optimizers = self._given_optimizers

    def forward(self, batch: Batch) -> Any:
        is_known = self._is_inferred or self._runs_own_backward or not self.is_training
        with nullcontext() if is_known else self._watching_autograd():
            output = self.function(batch.data)
        if (loss := loss_of(output)) is None and not is_known and isinstance(output, Mapping):
            terms = [each for each in tensors_in(output) if each.requires_grad and each.numel() == 1]
            return sum(terms[1:], terms[0]) if terms else None
        return loss

    @contextmanager
    def _watching_autograd(self) -> Iterator[None]:
        differentiate = torch.autograd.grad

        def grad(*args: Any, **kwargs: Any) -> Any:
            self._has_differentiated = True
            return differentiate(*args, **kwargs)

        with on_backward(self._note_backward), patched(torch.autograd, "grad", functools.wraps(differentiate)(grad)):
            yield

    def loss_of(self, output: Tensor | None) -> Tensor | None:
        has_gradient = output is not None and output.requires_grad
        if not self.is_training or self._runs_own_backward or not (self._is_inferred or has_gradient):
            return None
        if output is None or not has_gradient:
            raise InvalidArgumentError(
                "The loss has no gradient: no parameter that it depends on has requires_grad=True. "
                'For inference, pass mode="eval".'
            )
        if output.numel() != 1:
            raise InvalidArgumentError(
                f"The loss must be one number, but its shape is {tuple(output.shape)}. Average it."
            )
        return output

    def backward(self, loss: Tensor) -> None:
        try:
            self._has_differentiated = True
            loss.backward()
        except RuntimeError as error:
            is_second = "backward through the graph a second time" in str(error)
            if self._is_inferred or not is_second or self.has_default_optimizers:
                raise
            self._note_backward()  # through torch.autograd.grad
        else:
            leave_gradients()

    def _note_backward(self, _: object = None) -> None:
        self._runs_own_backward = True

    def run_trial(self, batch: Batch) -> None:
        def evaluate() -> Any:
            self._zero_grad()
            return self.forward_backward(batch)

        def update() -> None:
            for optimizer in self.optimizers:
                optimizer.step(evaluate) if needs_closure(optimizer) else optimizer.step()

        self.optimizer_steps.recent.clear()
        may_repeat = self.batches_per_update > 1 or (
            self.is_training and not self._is_inferred and self.optimizer_steps.named
        )
        again = Batch(with_own_containers(batch.data)) if may_repeat else batch  # the step may pop the labels
        self.forward_backward(batch)
        if self.is_training and (trial := current_trial.get()) is not None and trial.has_left_gradients:
            if self.batches_per_update > 1:
                self.forward_backward(again)
            if not self.optimizers:
                self.optimizers, self.has_default_optimizers = self._default_optimizers(), True
            gradients = (parameter.grad for parameter in parameters_of(self.optimizers))
            is_sparse = any(gradient is not None and gradient.is_sparse for gradient in gradients)
            update() if is_sparse or any(map(needs_closure, self.optimizers)) else self.model.memory.run_update(update)
            self._zero_grad()
        elif self._runs_own_backward and not self.model.is_sharded:  # FSDP may not have reduced the gradients yet
            self._update_for_it(again)

    def _update_for_it(self, batch: Batch) -> None:
        """A step that leaves gradients to an optimizer which it names may update only every few batches."""
        if self.optimizer_steps.waiting():
            self.forward_backward(batch)  # beside the gradients of the last
        for optimizer in self.optimizer_steps.waiting():
            optimizer.step()
            optimizer.zero_grad()

    @property
    def lacks_update(self) -> bool:
        return self._runs_own_backward and self.optimizer_steps.has_unused(self._given_optimizers)

    def _zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _default_optimizers(self) -> list[Optimizer]:
        if isinstance(self.function, LightningCall) and (configured := self.function.optimizers()):
            return configured
        trained = [parameter for parameter in self.model.module.parameters() if parameter.requires_grad]
        sparse = [p for p in trained if p.grad is not None and p.grad.is_sparse]
        dense = [p for p in trained if p.grad is None or not p.grad.is_sparse]
        self._assumes_adamw = bool(trained)
        kinds = ((torch.optim.AdamW, dense), (torch.optim.SparseAdam, sparse))
        return [kind(parameters, lr=1e-8) for kind, parameters in kinds if parameters]

    def functions(self) -> list[object]:
        """The user's code that a step runs, as far as it is known."""
        hooks = ("forward", "training_step") if self.is_training else ("forward", "validation_step")
        return [
            self.function,
            self._loss_fn,
            *(getattr(type(unwrapped(self.model.module)), hook, None) for hook in hooks),
        ]

    @property
    def lacks_backward(self) -> bool:
        return self.is_training and self.is_in_users_loop and not (self._has_differentiated or self._runs_own_backward)

    def what_was_tried(self) -> str:
        """A note for an error that the step has raised."""
        call = self.function.last_call if isinstance(self.function, InferredCall) else None
        inferred = (
            f" It inferred the call {call}. If that is not how to call the model, say how with step=." if call else ""
        )
        return (
            f"autobatch was trying a batch of {self.batch_size}.{inferred} If the step needs an even number of "
            "rows, or more of them, pass multiple_of= or min_batch_size=."
        )

    def notes(self) -> list[str]:
        """What was assumed, for the report."""
        notes = []
        if self.lacks_backward:
            notes.append(
                "The step returned no loss and ran no backward pass, so only its forward pass was measured, and "
                'training would need more. Return the loss, or pass mode="eval" if this is inference.'
            )
        if self.lacks_update:
            notes.append(
                "One of the step's optimizers made no update in any trial, so its state and the work before its update "
                "were not measured, and training may need more. Search with a step that makes every update, or with "
                "one that returns its loss and accumulation_steps=."
            )
        if self._assumes_adamw:
            notes.append("No optimizer was given, so room is left for AdamW. Pass optimizer= to measure yours.")
        if isinstance(self.function, InferredCall) and self.function.stand_in:
            notes.append(f"The loss was a stand-in, {self.function.stand_in}. Pass loss_fn= or step= to measure yours.")
        return notes
