"""AutoBatch during one call of `fit`, `validate`, `test` or `predict`."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from autobatch.integrations.lightning.internals import STEP_HOOKS, check_private_names, lightning_module_named
from autobatch.integrations.lightning.loaders import resized, set_attributes
from autobatch.integrations.lightning.options import Options
from autobatch.integrations.lightning.steps import EvaluationStep, TrainingStep
from autobatch.integrations.lightning.trials import search_stage
from autobatch.patching import patched
from autobatch.report import Report
from autobatch.state.reachable import objects_near
from autobatch.state.rng import RandomGenerators, Restore
from autobatch.step.update import raise_if_interrupted

logger = logging.getLogger("autobatch")


class Run:
    """The patches on a Trainer for one stage.

    Callback hooks would not do: they cannot catch an error, nor run between wrapping the model and making the schedule.
    """

    def __init__(self, options: Options, trainer: Any, stage: str) -> None:
        check_private_names(trainer)
        self._options, self._trainer, self._stage = options, trainer, stage
        self._loop = getattr(trainer, f"{stage}_loop")
        self._batch_size: int | None = None
        self._has_size = options.sizing.keep_batch_size
        self._random_states: list[Restore] = []
        self._training: TrainingStep | None = None
        self._evaluation: EvaluationStep | None = None
        self.patches = ExitStack()
        self._wrap(trainer.strategy, "setup", self._set_up_strategy)
        self._wrap(trainer.strategy, "setup_optimizers", self._set_up_optimizers)
        self._wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)
        self._wrap(self._loop._data_source, "dataloader", self._loaders)
        self._guard_steps()

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.patches.enter_context(patched(owner, name, functools.partial(wrapper, getattr(owner, name))))

    def _guard_steps(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        evaluated = "validate" if self._stage == "fit" else self._stage
        if self._takes_batches(evaluated):
            self._wrap(trainer.strategy, STEP_HOOKS[evaluated], functools.partial(self._evaluate, evaluated))
        if self._stage != "fit" or not self._takes_batches("fit"):
            return
        if module.automatic_optimization:
            self._wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", self._make_closure)
            self._wrap(trainer.strategy, "optimizer_step", self._update)
        else:
            logger.warning(
                "With manual optimization, AutoBatch finds the batch size and guards validation, but does not guard "
                "training_step: an out-of-memory error there ends the run."
            )

    def _takes_batches(self, stage: str) -> bool:
        hook = STEP_HOOKS[stage]
        if "dataloader_iter" not in inspect.signature(getattr(self._trainer.lightning_module, hook)).parameters:
            return True
        logger.warning("%s draws its own batches, so AutoBatch neither sizes nor guards it.", hook)
        self._has_size = self._has_size or stage == self._stage
        return False

    # The size

    def _set_up_strategy(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        if not self._has_size and (known := self._options.known_batch_size(self._stage)) is not None:
            self._use(known)
        set_up(trainer)
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._find_size()

    def _restore(self, restore: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """FSDP reads the checkpoint, and so the size, only once the optimizers are made."""
        restore(*args, **kwargs)
        trainer = self._trainer
        if not (trainer.strategy.restore_checkpoint_after_setup and self._find_size()):
            return
        if self._stage == "fit":
            restore(*args, **kwargs)  # into the new optimizers
        if trainer.enable_autolog_hparams:  # they were logged with the old size
            lightning_module_named(trainer, "loggers.utilities")._log_hyperparams(trainer)

    def _set_up_optimizers(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        self._save_random_state([])
        set_up(trainer)

    def _loaders(self, request: Callable[[], Any]) -> Any:
        loaders = request()
        if not self._has_size:
            self._save_random_state(objects_near([loaders]))
        return loaders if self._batch_size is None else resized(self._trainer, loaders, self._batch_size)

    def _save_random_state(self, things: list[object]) -> None:
        self._random_states.append(RandomGenerators([self._trainer.strategy.root_device], things).save())

    def _find_size(self) -> bool:
        """Find the size if need be, then set up again all that was made from the old one."""
        if self._has_size:
            return False
        trainer, loop = self._trainer, self._loop
        batch_size, report = self._options.known_batch_size(self._stage), None
        if batch_size is None:
            self._save_random_state([])
            loop.setup_data()
            report = search_stage(trainer, self._stage, self._options)
            batch_size = report.batch_size if report else None
        if loop._data_fetcher is not None:
            loop._data_fetcher.teardown()
        loop._combined_loader = loop._data_fetcher = None
        while self._random_states:  # back to the earliest, as in a run that was given the size by hand
            self._random_states.pop()()
        self._has_size = True
        if batch_size is not None:
            self._use(batch_size, report)
        if self._stage == "fit":
            trainer.strategy.setup_optimizers(trainer)
            trainer.strategy.setup_precision_plugin()
        return True

    def _use(self, batch_size: int, report: Report | None = None) -> None:
        self._batch_size, self._has_size = batch_size, True
        self._options.keep(self._stage, batch_size, report)
        if self._options.leading_stage == self._stage:
            set_attributes(self._trainer, self._options.sizing.batch_arg_name, batch_size)

    # The guard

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
            self._training.pending_update.is_first = False
        return result

    def _evaluate(self, stage: str, step: Callable[..., Any], *args: Any) -> Any:
        if not self._has_size:  # a trial of the search
            return step(*args)
        self._evaluation = self._evaluation or EvaluationStep(
            self._trainer, step, self._options, self._options.policy(stage)
        )
        return self._evaluation.run(*args)
