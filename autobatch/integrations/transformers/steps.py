"""A trainer's own training and prediction steps, as the guard runs them."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.data.micro_batches import Batch
from autobatch.distributed.model import WrappedModel
from autobatch.integrations.deferred import DeferredBackward
from autobatch.patching import patched
from autobatch.state.optimizers import needs_closure
from autobatch.step.base import InferStep, Step, current_trial
from autobatch.step.update import Update
from autobatch.step.weights import Weight

_FRUGAL_TILE_WIDTH = 2048


def state_of(trainer: Any) -> list[object]:
    """The trainer with its own containers, in which TRL's trainers collect their metrics."""
    return [trainer, *(value for value in vars(trainer).values() if isinstance(value, dict | list | deque))]


def overridden_steps(trainer: Any) -> list[object]:
    """A subclass's own code for a batch, whose variables may hold state."""
    names = ("training_step", "compute_loss", "prediction_step")
    return [getattr(type(trainer), name) for name in names if _is_overridden(trainer, name)]


class _TrainersStep(Step):
    """A step of a trainer, which is its `owner`."""

    def roots(self) -> list[object]:
        return [*state_of(self.owner), *overridden_steps(self.owner)]

    def frugal(self) -> AbstractContextManager[object]:
        """TRL's fused head works out logits in tiles, whose width no batch size changes."""
        trl, name = sys.modules.get("trl.trainer.utils"), "_CHUNKED_LOGPROB_CHUNK_SIZE"
        return patched(trl, name, min(getattr(trl, name), _FRUGAL_TILE_WIDTH)) if hasattr(trl, name) else nullcontext()


class TrainingStep(_TrainersStep):
    """`training_step`, whoever has overridden it. The trainer clips and updates, with the whole batch's gradient.

    On a whole batch it runs as it is. On a micro-batch its backward pass is put off until it has returned, when the
    loss's share is known.
    """

    def __init__(
        self, trainer: Any, model: nn.Module, training_step: Callable[..., Any], weight: Weight | None
    ) -> None:
        super().__init__(
            WrappedModel(model), lambda inputs, *args, **kwargs: training_step(model, inputs, *args, **kwargs), weight
        )
        self.owner, self.accumulates = trainer, trainer.args.gradient_accumulation_steps > 1
        self.may_change_weights = any(map(partial(_is_overridden, trainer), ("training_step", "compute_loss")))
        self.may_group_by_length = not trainer.args.torch_compile  # each length would be compiled
        optimizers = [each for each in [trainer.optimizer] if isinstance(each, Optimizer) and not needs_closure(each)]
        self.pending_update = Update(self.model, optimizers, trainer.accelerator.scaler, None)
        self._deferred = DeferredBackward("training_step")

    def forward_backward(self, batch: Batch, share: float = 1.0) -> Any:
        return super().forward(batch)

    def forward(self, batch: Batch) -> Any:
        with self._deferred.watching():
            return super().forward(batch)

    def loss_of(self, output: Any) -> Tensor | None:
        return self._deferred.take_loss()

    def backward(self, loss: Tensor) -> None:
        self._deferred.backward(loss)

    def prepare_update(self, *, is_memory_tight: bool = False) -> None:
        self.pending_update.prepare()
        if current_trial.get() is None:
            self.pending_update.check_room(is_memory_tight=is_memory_tight)


def _is_overridden(trainer: Any, method: str) -> bool:
    return not getattr(type(trainer), method).__module__.startswith("transformers.")


class PredictionStep(_TrainersStep, InferStep):
    """`prediction_step`, in the gradient mode that it sets itself."""

    grad_enabled = None

    def __init__(self, trainer: Any, model: nn.Module, prediction_step: Callable[..., Any]) -> None:
        def function(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            return prediction_step(model, inputs, *args, **kwargs)

        super().__init__(WrappedModel(model), function, None, None, None)
        self.owner = trainer
        self.pad_value = self.pad_value if getattr(trainer.args, "predict_with_generate", False) else None


class MethodStep(_TrainersStep, InferStep):
    """A model's `generate` or `forward`, as called while a batch is prepared. Its arguments are the batch."""

    def __init__(self, model: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__(WrappedModel(model), lambda call: method(*call["args"], **call["kwargs"]), None, None, None)

    def roots(self) -> list[object]:
        return []
