"""The micro-batch loop, set inside Lightning's training closure and evaluation steps."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import LBFGS

from autobatch.errors import InvalidArgumentError
from autobatch.guard.loop import MicroBatchLoop
from autobatch.guard.pacing import Pacer
from autobatch.guard.training import TrainWork
from autobatch.guard.update import Update
from autobatch.guard.weights import Weighing
from autobatch.guard.work import Attempt, Call, InferWork
from autobatch.parallel.model import WrappedModel
from autobatch.trainer.internals import strategy_hook, undone_on_error
from autobatch.trainer.logs import HeldLogs
from autobatch.trainer.plan import Plan

logger = logging.getLogger("autobatch")


def _warn_unguarded(error: InvalidArgumentError) -> None:
    """The search is of use even where the guard is not, so the run goes on."""
    logger.warning("AutoBatch will not be able to recover this step if it runs out of memory. %s", error)


class _Training(TrainWork):
    """Lightning scales, clips and updates. This leaves it the whole batch's gradient."""

    def __init__(self, model: WrappedModel, weighing: Weighing, update: Update, logs: HeldLogs) -> None:
        super().__init__(model, weighing, update)
        self._logs = logs
        self.run_backward: Callable[[Tensor], None] = Tensor.backward

    def run(self, attempt: Attempt) -> Any:
        self._logs.begin_attempt()
        result = super().run(attempt)
        self._logs.end_attempt(attempt.pieces, lambda: self._weighing.shares(attempt.pieces))
        return result

    def loss_of(self, output: Any) -> Tensor | None:
        return None if output is None else super().loss_of(output)

    def backward(self, loss: Tensor) -> None:
        self.run_backward(loss)

    def finish(self) -> None:
        pass

    def finish_trial(self) -> None:
        pass

    def doubt(self, error: InvalidArgumentError) -> None:
        _warn_unguarded(error)


class _Evaluation(InferWork):
    def __init__(self, weighing: Weighing, logs: HeldLogs) -> None:
        self._weighing, self._logs = weighing, logs

    def run(self, attempt: Attempt) -> Any:
        self._logs.begin_attempt()
        # Lightning has set the gradient mode, and the user may have asked for gradients.
        result = self.run_pieces(attempt)
        self._logs.end_attempt(attempt.pieces, lambda: self._weighing.shares(attempt.pieces))
        return result

    def doubt(self, error: InvalidArgumentError) -> None:
        _warn_unguarded(error)


class TrainingGuard:
    def __init__(self, trainer: Any, plan: Plan, pacer: Pacer) -> None:
        self._trainer, self._call_hook = trainer, strategy_hook(trainer)
        self._logs = HeldLogs(trainer.lightning_module)
        model = WrappedModel(trainer.strategy.model)
        self.update = Update(model, [each for each in trainer.optimizers if not isinstance(each, LBFGS)], None, None)
        self._work = _Training(model, Weighing(model.module, plan.weight), self.update, self._logs)
        self._last_loss: Tensor | None = None
        self._work.accumulates = trainer.accumulate_grad_batches > 1
        self._loop = MicroBatchLoop(model, self._work, plan.guard, plan.split, lambda: [trainer.optimizers], pacer)

    def run(self, arguments: list[Any], optimizer: Any) -> Any:
        """Forward and backward for `training_step(*arguments)`. Gives what that would have returned, detached."""
        call = self._prepared(arguments, optimizer)
        with self._logs.holding():
            result = self._loop.run(call, arguments[0])
            if self._loop.pacer.is_last_skipped:
                self._logs.discard()
        return None if result is None else result[0] if result[1] is None else {"loss": result[0], **result[1]}

    def run_unsplit(self, arguments: list[Any], optimizer: Any) -> Tensor | None:
        """For a trial of the search. Gives the loss."""
        self._loop.run_unsplit(self._prepared(arguments, optimizer), arguments[0])
        return self._last_loss

    def _prepared(self, arguments: list[Any], optimizer: Any) -> Call:
        window, others = self._trainer.accumulate_grad_batches, arguments[1:]
        self._work.run_backward = lambda loss: self._call_hook("backward", loss / window, optimizer)
        return Call(self._training_step, tuple(others))

    def _training_step(self, piece: Any, *others: Any) -> tuple[Tensor, dict[str, Any] | None] | None:
        self._logs.begin_piece()
        output = self._call_hook("training_step", piece, *others)
        self._trainer.strategy.post_training_step()
        self._last_loss = None
        if output is None:
            if self._trainer.world_size > 1:
                raise InvalidArgumentError("Lightning cannot skip a training_step that returns None on several ranks.")
            return None
        loss, extras = output, None
        if isinstance(output, Mapping):
            loss, extras = output.get("loss"), {key: value for key, value in output.items() if key != "loss"}
        self._last_loss = loss.detach() if isinstance(loss, Tensor) else None
        return loss, extras


class EvaluationGuard:
    def __init__(self, trainer: Any, plan: Plan, pacer: Pacer) -> None:
        self._module, self._logs = trainer.lightning_module, HeldLogs(trainer.lightning_module)
        model = WrappedModel(trainer.strategy.model)
        work = _Evaluation(Weighing(model.module, plan.weight), self._logs)
        self._loop = MicroBatchLoop(model, work, plan.guard, plan.split, list, pacer)

    def run(self, step: Callable[..., Any], batch: Any, *others: Any) -> Any:
        def run_piece(piece: Any) -> Any:
            self._logs.begin_piece()
            with undone_on_error(self._module):
                return step(piece, *others)

        with self._logs.holding():
            result = self._loop.run(Call(run_piece), batch)
            if self._loop.pacer.is_last_skipped:
                self._logs.discard()
        return result
