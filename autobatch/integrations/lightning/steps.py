"""A LightningModule's training and evaluation steps, as the guard runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS

from autobatch.data.micro_batches import Batch
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError
from autobatch.guard.loop import Guard
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.integrations.deferred import DeferredBackward
from autobatch.integrations.lightning.internals import STEP_HOOKS, call_strategy_hook, is_overridden
from autobatch.integrations.lightning.logs import HeldLogs
from autobatch.integrations.lightning.options import Options
from autobatch.patching import patched
from autobatch.step.base import Step
from autobatch.step.losses import loss_in, loss_of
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
        from_backward = self._logs.take()
        if output is None:
            return None
        for entries in (output["logs"], from_backward):
            self._logs.release(entries)
        return output["returned"]

    def forward(self, batch: Batch) -> Any:
        self._logs.take()
        return {"returned": super().forward(batch), "logs": self._logs.take()}


class TrainingStep(_LightningStep, TrainStep):
    """`training_step` and backward. Lightning scales, clips and updates, with the whole batch's gradient.

    Where the user's hooks get the loss on its way to backward, they count as part of a micro-batch's forward pass.
    """

    def __init__(self, trainer: Any, options: Options, policy: MicroBatchPolicy) -> None:
        optimizers = [each for each in trainer.optimizers if not isinstance(each, LBFGS)]
        self.pending_update = Update(WrappedModel(trainer.strategy.model), optimizers, None, None)
        super().__init__(self._training_step, self.pending_update, options.weight)
        self.accumulates = trainer.accumulate_grad_batches > 1
        self._trainer, self._call_hook = trainer, call_strategy_hook(trainer)
        module = trainer.lightning_module
        self._callbacks = [each for each in trainer.callbacks if is_overridden(each, "on_before_backward")]
        has_hooks = self._callbacks or is_overridden(module, "on_before_backward") or is_overridden(module, "backward")
        self._deferred = DeferredBackward("a backward hook") if has_hooks else None
        self.may_change_weights = bool(has_hooks)
        self.guarded_by(options, policy, module)

    def run_for(self, optimizer: Any, arguments: Iterable[Any]) -> Any:
        """Forward and backward for `training_step(*arguments)`. Returns what that would have, detached."""
        self._optimizer, plugin = optimizer, self._trainer.precision_plugin
        # It calls `on_after_backward`, which may change the gradients and so must see the whole batch's, once.
        with patched(plugin, "post_backward", lambda loss, _: loss.detach()):
            output = self.run(*arguments)
        if output is not None:
            plugin.post_backward(loss_of(output), self._module)
        return output

    def roots(self) -> list[object]:
        return [*self._trainer.optimizers, *self._callbacks, self._module.training_step]

    def forward_backward(self, batch: Batch, share: float = 1.0) -> Any:
        with patched(self, "_deferred", None) if self._deferred else nullcontext():
            return super().forward_backward(batch, share)

    def _training_step(self, *arguments: Any) -> Any:
        output = self._call_hook("training_step", *arguments)
        self._trainer.strategy.post_training_step()
        if output is None and self._trainer.world_size > 1:
            raise InvalidArgumentError("Lightning cannot skip a training_step that returns None on several ranks.")
        if isinstance(output, Mapping) and "loss" not in output and (loss := loss_in(output)) is not None:
            output = {**output, "loss": loss}
        if self._deferred is not None and output is not None:
            with self._deferred.watching():
                self._lightnings_backward(TrainStep.loss_of(self, output))
        return output

    def loss_of(self, output: Any) -> Tensor | None:
        if output["returned"] is None:
            return None
        return super().loss_of(output["returned"]) if self._deferred is None else self._deferred.take_loss()

    def backward(self, loss: Tensor) -> None:
        self._lightnings_backward(loss) if self._deferred is None else self._deferred.backward(loss)

    def _lightnings_backward(self, loss: Any) -> None:
        self._call_hook("backward", loss / self._trainer.accumulate_grad_batches, self._optimizer)

    def update(self) -> None:
        """Lightning makes it."""


class EvaluationStep(_LightningStep):
    """A validation, test or prediction step, in the gradient mode that Lightning has set."""

    is_training = False

    def __init__(self, trainer: Any, stage: str, hook: Callable[..., Any], options: Options) -> None:
        super().__init__(WrappedModel(trainer.strategy.model), hook, options.weight)
        self._name = STEP_HOOKS[stage]
        self.guarded_by(options, options.policy(stage), trainer.lightning_module)

    def roots(self) -> list[object]:
        return [getattr(self._module, self._name)]


class TransferStep(Step):
    """`on_after_batch_transfer`, where augmentations on the device may run out of memory. It needs no other rank."""

    is_training = False

    def __init__(self, trainer: Any, hook: Callable[..., Any]) -> None:
        super().__init__(WrappedModel(nn.Module()), hook)
        self.model.device = trainer.strategy.root_device
        self._holders = [trainer.lightning_module, trainer.datamodule]

    def roots(self) -> list[object]:
        return self._holders
