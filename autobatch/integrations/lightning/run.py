"""AutoBatch during one call of `fit`, `validate`, `test` or `predict`."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from autobatch.guard.loop import Guard
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.integrations.lightning.internals import STEP_HOOKS, check_private_names, is_overridden
from autobatch.integrations.lightning.loaders import attributes_set
from autobatch.integrations.lightning.options import Options
from autobatch.integrations.lightning.sizing import Sizer
from autobatch.integrations.lightning.steps import EvaluationStep, TrainingStep, TransferStep
from autobatch.patching import wrap
from autobatch.settings import GuardSettings
from autobatch.step.update import raise_if_interrupted

logger = logging.getLogger("autobatch")


class Run:
    """The patches on a Trainer for one stage.

    Callback hooks would not do: they cannot catch an error, nor run between wrapping the model and making the schedule.
    """

    def __init__(self, options: Options, trainer: Any, stage: str) -> None:
        check_private_names(trainer)
        self._options, self._trainer, self._stage = options, trainer, stage
        self._training: TrainingStep | None = None
        self._evaluation: EvaluationStep | None = None
        self._transfers: dict[object, Guard] = {}
        self.patches = ExitStack()
        self._sizer = Sizer(options, trainer, stage, self.patches)
        self._guard_steps()

    def _guard_steps(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        evaluated = "validate" if self._stage == "fit" else self._stage
        if any(is_overridden(each, "on_after_batch_transfer") for each in (module, trainer.datamodule)):
            wrap(self.patches, trainer.strategy, "batch_to_device", self._to_device)
        if self._takes_batches(evaluated):
            wrap(self.patches, trainer.strategy, STEP_HOOKS[evaluated], functools.partial(self._evaluate, evaluated))
        if self._stage != "fit" or not self._takes_batches("fit"):
            return
        if module.automatic_optimization:
            wrap(self.patches, trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", self._make_closure)
            wrap(self.patches, trainer.strategy, "optimizer_step", self._update)
            if any(is_overridden(each, "on_before_zero_grad") for each in (module, *trainer.callbacks)):
                logger.warning(
                    "AutoBatch calls on_before_zero_grad before training_step, where Lightning calls it after. If the "
                    "step uses what that hook changes, such as a teacher's weights, it gets them one batch sooner."
                )
        else:
            logger.warning(
                "With manual optimization, AutoBatch finds the batch size and guards validation, but does not guard "
                "training_step: an out-of-memory error there ends the run."
            )

    def _takes_batches(self, stage: str) -> bool:
        hook = STEP_HOOKS[stage]
        if not callable(method := getattr(self._trainer.lightning_module, hook)):  # as after `validation_step = None`
            return False
        if "dataloader_iter" not in inspect.signature(method).parameters:
            return True
        logger.warning("%s draws its own batches, so AutoBatch neither sizes nor guards it.", hook)
        self._sizer.has_size = self._sizer.has_size or stage == self._stage
        return False

    def _make_closure(self, make: Callable[..., Any], kwargs: dict[str, Any], optimizer: Any, batch_idx: int) -> Any:
        trainer = self._trainer
        optimization = trainer.fit_loop.epoch_loop.automatic_optimization
        self._training = step = self._training or TrainingStep(trainer, self._options, self._options.policy("fit"))
        zero_grad = optimization._make_zero_grad_fn(batch_idx, optimizer)

        def forward_and_backward() -> Any:
            if zero_grad is not None:  # first, or the last window's gradients would be saved for a rollback
                zero_grad()
            output = step.run_for(optimizer, kwargs.values())
            return optimization.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)

        return type(make(kwargs, optimizer, batch_idx))(step_fn=forward_and_backward)

    def _update(
        self, update: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        has_gradients = False

        def noting_closure() -> Any:
            nonlocal has_gradients
            loss = closure()
            has_gradients = True
            return loss

        try:
            result = update(optimizer, noting_closure, *args, **kwargs)
        except Exception as error:
            if has_gradients and self._training is not None:  # a trial of the search keeps its own errors
                raise_if_interrupted(error, [optimizer])
            raise
        if self._training is not None:
            self._training.pending_update.note_made()
        return result

    def _evaluate(self, stage: str, step: Callable[..., Any], *args: Any) -> Any:
        if not self._sizer.has_size:  # a trial of the search
            return step(*args)
        self._evaluation = self._evaluation or EvaluationStep(self._trainer, stage, step, self._options)
        size = (
            self._sizer.batch_size if stage == self._stage and self._sizer.batch_size else self._options.own_attribute
        )
        with attributes_set(self._trainer, self._options.sizing.batch_arg_name, size):
            return self._evaluation.run(*args)

    def _to_device(self, move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The module is patched only meanwhile, or a copy of it, as for an average, would take the Trainer along."""
        with ExitStack() as patches:
            wrap(patches, self._trainer.lightning_module, "_call_batch_hook", self._transfer)
            return move(*args, **kwargs)

    def _transfer(self, call: Callable[..., Any], hook: str, batch: Any, *args: Any) -> Any:
        if hook != "on_after_batch_transfer" or not self._sizer.has_size:
            return call(hook, batch, *args)
        if (key := self._trainer.state.stage) not in self._transfers:  # the hook often differs in training
            step = TransferStep(self._trainer, functools.partial(call, hook))
            settings = GuardSettings(exact=self._options.guard.exact, multiple_of=self._options.guard.multiple_of)
            self._transfers[key] = Guard(step, settings, None, MicroBatchPolicy())
        return self._transfers[key].run(batch, args, {})
