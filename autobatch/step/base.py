"""The `Step` that the search, the guard and the integrations all run, and its simplest kind: inference."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autobatch.data.joining import join
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import map_leaves
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError
from autobatch.step.autograd import zero_backward_from


@dataclass
class TrialRun:
    """A step that is run only to be measured, and then undone. A guarded step inside it does not recover."""

    has_left_gradients: bool = False


current_trial: ContextVar[TrialRun | None] = ContextVar("current_trial", default=None)


def leave_gradients() -> None:
    """Tell the trial, if there is one, that the update is still to be made."""
    if (trial := current_trial.get()) is not None:
        trial.has_left_gradients = True


class Step:
    """The user's function of a batch, in the order in which it runs.

    `forward_backward` and `prepare_update` can be undone and run again, on a batch or its micro-batches. `update`
    cannot. This base class only calls the function; subclasses say what the loss and the update are.
    """

    is_atomic = True  # whether a failure undoes every micro-batch; if not, each stands once it has run
    is_training = True
    accumulates = False  # whether gradients are left for a later update
    grad_enabled: bool | None = None  # None keeps the caller's mode

    def __init__(self, model: WrappedModel, function: Callable[..., Any]) -> None:
        self.model, self.function = model, function
        self.optimizers: list[Optimizer] = []

    def roots(self) -> list[object]:
        """The objects from which all that the step changes can be reached."""
        return [self.function, *self.optimizers]

    def forward_backward(self, batch: Batch, share: float = 1.0) -> Any:
        """Back-propagate this share of the batch's loss, if there is one. Returns the output, detached."""
        if self.grad_enabled not in (None, torch.is_grad_enabled()):
            with torch.set_grad_enabled(bool(self.grad_enabled)):
                return Step.forward_backward(self, batch, share)
        output = self.forward(batch)
        if (loss := self.loss_of(output, batch)) is None:
            return output
        output = detached(output)  # extras may hold activations that backward would free
        if not share:
            zero_backward_from([loss])
        self.backward(loss if share in (0, 1) else loss * share)
        return output

    def forward(self, batch: Batch) -> Any:
        # The function gets containers of its own, because if it pops the labels a retry must still find them.
        return self.function(map_leaves(lambda leaf: leaf, batch.data), *batch.args, **batch.kwargs)

    def loss_of(self, output: Any, batch: Batch) -> Tensor | None:
        return None

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def shares(self, micro_batches: list[Batch]) -> list[float]:
        """How much each micro-batch's loss counts."""
        rows = [0 if each.is_padding else each.rows for each in micro_batches]
        return [count / max(sum(rows), 1) for count in rows]

    def join(self, outputs: list[Any], micro_batches: list[Batch], shares: list[float]) -> Any:
        """The whole batch's output, from those of its micro-batches."""
        return join(outputs, [each.rows for each in micro_batches], shares)

    def prepare_update(self, *, is_memory_tight: bool = False) -> None:
        """Do all of the update that can still be undone."""

    def update(self) -> None:
        """Called once every rank's attempt has passed."""

    def run_trial(self, batch: Batch) -> None:
        """A whole step, with no recovery."""
        self.forward_backward(batch)
        self.prepare_update()
        self.update()

    def begin_trial(self) -> None:
        """Set up what the first step needs. The search undoes it afterwards."""

    def inputs_with_gradients(self, batch: Batch) -> list[Tensor]:
        """The inputs that `backward` reaches."""
        return []

    def warn_or_raise(self, error: InvalidArgumentError) -> None:
        """Called if the first batch shows that splitting one would fail or be wrong."""
        raise error

    def on_first_split(self, batch: Batch) -> None:
        """Tell the user what splitting means for this kind of step."""


class InferStep(Step):
    """The step of `infer_step`: a function that returns outputs, with gradients off."""

    is_training = False
    grad_enabled: bool | None = False


def detached(output: Any) -> Any:
    if type(output) is Tensor:
        return output.detach()
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, output)
