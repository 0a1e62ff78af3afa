"""A LightningModule's training and evaluation steps, as the guard runs them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import LBFGS

from autobatch.data.micro_batches import Batch
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError
from autobatch.guard.loop import Guard
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.integrations.lightning.internals import call_strategy_hook
from autobatch.integrations.lightning.logs import Entry, HeldLogs, merge
from autobatch.integrations.lightning.options import Options
from autobatch.patching import patched
from autobatch.step.base import Step
from autobatch.step.train import TrainStep
from autobatch.step.update import Update
from autobatch.step.weights import Weighing

logger = logging.getLogger("autobatch")


@dataclass
class _Output:
    """What a hook returned, and what it logged."""

    value: Any
    logs: list[Entry]


class _LightningStep(Step):
    """A step whose calls of `self.log` are part of its output."""

    def guarded_by(self, options: Options, policy: MicroBatchPolicy, module: Any) -> None:
        self._module, self._logs = module, HeldLogs(module)
        self._guard = Guard(self, options.guard, options.split, policy)

    def run(self, batch: Any, *others: Any) -> Any:
        """What the hook would have returned for the whole batch, which is also what gets logged."""
        with patched(self._module, "log", self._logs):
            output = self._guard.run(batch, others, {})
        self._logs.release(output.logs if output else [])
        return output and output.value

    def forward_backward(self, batch: Batch, share: float = 1.0) -> _Output:
        self._logs.entries = []
        return _Output(super().forward_backward(batch, share), self._logs.entries)

    def join(self, outputs: list[_Output], micro_batches: list[Batch], shares: list[float]) -> _Output:
        logs = merge([output.logs for output in outputs], [batch.rows for batch in micro_batches], shares)
        kept = [index for index, output in enumerate(outputs) if output.value is not None]  # a step may skip its batch
        if not any(shares[index] for index in kept):
            return _Output(None, logs)
        values = [outputs[index].value for index in kept]
        return _Output(super().join(values, [micro_batches[i] for i in kept], [shares[i] for i in kept]), logs)

    def warn_or_raise(self, error: InvalidArgumentError) -> None:
        """The search is of use even where the guard is not, so the run goes on."""
        logger.warning("AutoBatch will not be able to recover this step if it runs out of memory. %s", error)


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
        result = self.run(*arguments)
        return None if result is None else result[0] if result[1] is None else {"loss": result[0], **result[1]}

    def roots(self) -> list[object]:
        return list(self._trainer.optimizers)

    def _training_step(self, *arguments: Any) -> tuple[Any, dict[str, Any] | None] | None:
        output = self._call_hook("training_step", *arguments)
        self._trainer.strategy.post_training_step()
        if output is None and self._trainer.world_size > 1:
            raise InvalidArgumentError("Lightning cannot skip a training_step that returns None on several ranks.")
        if isinstance(output, Mapping):
            return output.get("loss"), {key: value for key, value in output.items() if key != "loss"}
        return None if output is None else (output, None)

    def loss_of(self, output: Any, batch: Batch) -> Tensor | None:
        return None if output is None else super().loss_of(output, batch)

    def backward(self, loss: Tensor) -> None:
        self._call_hook("backward", loss / self._trainer.accumulate_grad_batches, self._optimizer)

    def update(self) -> None:
        """Lightning makes it."""


class EvaluationStep(_LightningStep):
    """A validation, test or prediction step, in the gradient mode that Lightning has set."""

    is_training = False

    def __init__(self, trainer: Any, hook: Callable[..., Any], options: Options, policy: MicroBatchPolicy) -> None:
        super().__init__(WrappedModel(trainer.strategy.model), hook)
        self._weighing = Weighing(self.model.module, options.weight)
        self.guarded_by(options, policy, trainer.lightning_module)

    def roots(self) -> list[object]:
        return []

    def shares(self, micro_batches: list[Batch]) -> list[float]:
        return self._weighing.shares(micro_batches)
