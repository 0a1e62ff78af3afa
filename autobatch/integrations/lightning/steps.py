"""A LightningModule's training and evaluation steps, as the guard runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS

from autobatch.data.micro_batches import Batch
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError
from autobatch.guard.loop import Guard
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.integrations.lightning.internals import call_strategy_hook
from autobatch.integrations.lightning.logs import HeldLogs
from autobatch.integrations.lightning.options import Options
from autobatch.patching import patched
from autobatch.step.base import Step
from autobatch.step.losses import loss_in
from autobatch.step.train import TrainStep
from autobatch.step.update import Update


class _LightningStep(Step):
    """A step whose calls of `self.log` are part of its output."""

    def guarded_by(self, options: Options, policy: MicroBatchPolicy, module: Any) -> None:
        self._module, self._logs = module, HeldLogs(module)
        self._guard = Guard(self, options.guard, options.split, policy)

    def run(self, batch: Any, *others: Any) -> Any:
        """What the hook would have returned for the whole batch, which is also what gets logged."""
        with patched(self._module, "log", self._logs):
            output = self._guard.run(batch, others, {})
        from_backward = self._logs.take()  # of the last micro-batch, which sees the whole batch's gradient
        if output is None:
            return None
        for entries in (output["logs"], from_backward):
            self._logs.release(entries)
        return output["returned"]

    def forward(self, batch: Batch) -> Any:
        self._logs.take()
        return {"returned": super().forward(batch), "logs": self._logs.take()}


class TrainingStep(_LightningStep, TrainStep):
    """`training_step` and backward. Lightning scales, clips and updates, with the whole batch's gradient."""

    def __init__(self, trainer: Any, options: Options, policy: MicroBatchPolicy) -> None:
        optimizers = [each for each in trainer.optimizers if not isinstance(each, LBFGS)]
        self.pending_update = Update(WrappedModel(trainer.strategy.model), optimizers, None, None)
        super().__init__(self._training_step, self.pending_update, options.weight)
        self.accumulates = trainer.accumulate_grad_batches > 1
        self._trainer, self._call_hook = trainer, call_strategy_hook(trainer)
        self.guarded_by(options, policy, trainer.lightning_module)

    def run_for(self, optimizer: Any, arguments: Iterable[Any]) -> Any:
        """Forward and backward for `training_step(*arguments)`. Returns what that would have, detached."""
        self._optimizer = optimizer
        return self.run(*arguments)

    def roots(self) -> list[object]:
        return list(self._trainer.optimizers)

    def _training_step(self, *arguments: Any) -> Any:
        output = self._call_hook("training_step", *arguments)
        self._trainer.strategy.post_training_step()
        if output is None and self._trainer.world_size > 1:
            raise InvalidArgumentError("Lightning cannot skip a training_step that returns None on several ranks.")
        if isinstance(output, Mapping) and "loss" not in output and (loss := loss_in(output)) is not None:
            return {**output, "loss": loss}
        return output

    def loss_of(self, output: Any) -> Tensor | None:
        return None if output["returned"] is None else super().loss_of(output["returned"])

    def backward(self, loss: Tensor) -> None:
        self._call_hook("backward", loss / self._trainer.accumulate_grad_batches, self._optimizer)

    def update(self) -> None:
        """Lightning makes it."""


class EvaluationStep(_LightningStep):
    """A validation, test or prediction step, in the gradient mode that Lightning has set."""

    is_training = False

    def __init__(self, trainer: Any, hook: Callable[..., Any], options: Options, policy: MicroBatchPolicy) -> None:
        super().__init__(WrappedModel(trainer.strategy.model), hook, options.weight)
        self.guarded_by(options, policy, trainer.lightning_module)

    def roots(self) -> list[object]:
        return []


class TransferStep(Step):
    """`on_after_batch_transfer`, where augmentations on the device may run out of memory. It needs no other rank."""

    is_training = False

    def __init__(self, trainer: Any, hook: Callable[..., Any]) -> None:
        super().__init__(WrappedModel(nn.Module()), hook)
        self.model.device = trainer.strategy.root_device
        self._holders = [trainer.lightning_module, trainer.datamodule]

    def roots(self) -> list[object]:
        return self._holders
