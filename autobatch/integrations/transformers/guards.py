"""Running a trainer's steps under their guards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from autobatch.distributed.model import WrappedModel
from autobatch.guard.loop import Guard
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.integrations.transformers.steps import MethodStep, PredictionStep, TrainingStep
from autobatch.patching import patched
from autobatch.settings import GuardSettings
from autobatch.step.base import Step
from autobatch.step.weights import Weight
from autobatch.strategies.forwards import replaced_forward


class Guards:
    """A guard for each kind of step, each with a micro-batch size of its own."""

    def __init__(self, trainer: Any, settings: GuardSettings, weight: Weight | None) -> None:
        self._trainer, self._settings, self._weight = trainer, settings, weight
        self.policies = {"train": MicroBatchPolicy()}
        self._guards: dict[str, Guard] = {}
        self._is_inside = False

    def forget(self) -> None:
        """For a new run, which may have another optimizer or wrapper."""
        self._guards.clear()

    def update_made(self) -> None:
        if (guard := self._guards.get("train")) is not None and isinstance(guard.step, TrainingStep):
            guard.step.pending_update.note_made()

    def training_step(
        self, original: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        model.train()
        # A schedule-free optimizer moves the weights here, which a retry must not do again.
        if callable(train := getattr(self._trainer.optimizer, "train", None)):
            train()
        make_step = partial(TrainingStep, self._trainer, model, original, self._weight)
        with self._prepared(inputs) as inputs:
            return self._run("train", model, make_step, inputs, args, kwargs)

    def prediction_step(
        self, original: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        make_step = partial(PredictionStep, self._trainer, model, original)
        with self._prepared(inputs) as inputs:
            # Outputs join in another way when only the loss is wanted.
            name = "evaluate" if (*args, kwargs.get("prediction_loss_only"))[0] else "predict"
            return self._run(name, model, make_step, inputs, args, kwargs)

    def _run(
        self, name: str, model: nn.Module, make_step: Callable[[], Step], data: Any, args: Any, kwargs: Any
    ) -> Any:
        if name not in self._guards or self._guards[name].step.model.module is not model:
            settings = (
                self._settings if name == "train" else self._settings.model_copy(update={"micro_batch_size": None})
            )
            self._guards[name] = Guard(make_step(), settings, None, self.policies.setdefault(name, MicroBatchPolicy()))
        return self._guards[name].run(data, args, kwargs)

    @contextmanager
    def _prepared(self, inputs: Any) -> Iterator[Any]:
        """Prepare a batch once, however often it is attempted. GRPO generates and scores its completions there."""
        trainer = self._trainer
        with ExitStack() as stack:
            if type(trainer)._prepare_inputs.__qualname__ != "Trainer._prepare_inputs":
                for name in ("model", "ref_model"):
                    self._guard_methods(name, stack)
            inputs = trainer._prepare_inputs(inputs)
        base = next(each for each in type(trainer).__mro__ if each.__module__ == "transformers.trainer")
        with patched(trainer, "_prepare_inputs", partial(base._prepare_inputs, trainer)):  # type: ignore[attr-defined]
            yield inputs

    def _guard_methods(self, name: str, stack: ExitStack) -> None:
        if not isinstance(model := getattr(self._trainer, name, None), nn.Module):
            return
        model = self._trainer.accelerator.unwrap_model(model)
        # FSDP cannot be reset from inside the call that has gathered its parameters.
        if self._trainer.is_fsdp_enabled or WrappedModel(model).wrappers:
            return
        for method in filter(partial(hasattr, model), ("generate", "forward")):
            guarded = partial(self._call, f"{name}.{method}", model, getattr(model, method))
            stack.enter_context(
                replaced_forward(model, guarded) if method == "forward" else patched(model, method, guarded)
            )

    def _call(self, name: str, model: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or (torch.is_grad_enabled() and name.endswith("forward")):
            return method(*args, **kwargs)
        with patched(self, "_is_inside", True):
            return self._run(name, model, partial(MethodStep, model, method), {"args": args, "kwargs": kwargs}, (), {})
