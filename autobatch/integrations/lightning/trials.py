"""The search, with the module's own step, optimizers and precision plugin, unseen by the rest of the Trainer."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from autobatch.data.loaders import Proportions
from autobatch.data.micro_batches import Batch
from autobatch.data.sources import LoaderGroup
from autobatch.distributed.model import WrappedModel
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.integrations.lightning.internals import STEP_HOOKS, call_strategy_hook, lightning_module_named
from autobatch.integrations.lightning.loaders import attributes_set
from autobatch.integrations.lightning.options import Options
from autobatch.integrations.lightning.steps import TrainingStep
from autobatch.patching import patched
from autobatch.report import Report
from autobatch.search.datasets import saved_data
from autobatch.search.stages import search
from autobatch.state.variables import SavedVariables
from autobatch.step.undecorated import UndecoratedStep

_PARTS_OF_A_LOADER = ("dataset", "collate_fn", "sampler", "batch_sampler")
_PREFIXES = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}


class _TrainerStep(UndecoratedStep):
    """All that the Trainer does with one batch, from moving it to the update."""

    def __init__(
        self,
        trainer: Any,
        stage: str,
        training: TrainingStep | None,
        loader_index: int | None,
        size_name: str,
        undo: ExitStack,
    ) -> None:
        model = WrappedModel(trainer.strategy.model)
        super().__init__(model, self._step, optimizers=list(trainer.optimizers), is_training=stage == "fit")
        self._trainer, self._stage, self._training, self._loader_index = trainer, stage, training, loader_index
        self._size_name, self._undo, self.is_in_users_loop = size_name, undo, False
        self._call_hook = call_strategy_hook(trainer)
        self._call_module_hook = lightning_module_named(trainer, "trainer.call")._call_lightning_module_hook

    def roots(self) -> list[object]:
        return [*super().roots(), self._trainer.lr_scheduler_configs, self._trainer.precision_plugin]

    def run_trial(self, batch: Batch) -> None:
        if self._training is not None:
            self._training.accumulates = self.batches_per_update > 1
        with attributes_set(self._trainer, self._size_name, self.batch_size):
            self._step(batch.data)

    def begin_trial(self) -> None:
        """A step may rely on what the module's earlier hooks set up."""
        super().begin_trial()
        prefix = _PREFIXES[self._stage]
        self._undo.close()
        with self._saved_data().undone_at_close_of(self._undo):
            for hook in ["on_fit_start"] * self.is_training + [f"on_{prefix}_start", f"on_{prefix}_epoch_start"]:
                self._call_module_hook(self._trainer, hook)

    def _saved_data(self) -> SavedVariables:
        """The search does not put the data back, but the hooks may change it, as by moving a curriculum on."""
        loaders = getattr(self._trainer, f"{self._stage}_loop")._combined_loader.flattened
        parts = [getattr(each, name, None) for each in loaders for name in _PARTS_OF_A_LOADER]
        attributes = getattr(self._trainer.datamodule, "__dict__", {})
        return saved_data([*parts, *(each for each in attributes.values() if each is not self._trainer)], [attributes])

    def _step(self, batch: Any) -> None:
        trainer, module, index = self._trainer, self._trainer.lightning_module, self._loader_index or 0
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), dataloader_idx=index)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=index)
        if not self.is_training:
            hook = STEP_HOOKS[self._stage]
            parameters = inspect.signature(getattr(module, hook)).parameters.values()
            takes = 3 if any(each.kind is each.VAR_POSITIONAL for each in parameters) else len(parameters)
            self._call_hook(hook, *[batch, 0, index][: min(takes, 2 + (self._loader_index is not None))])
            return
        self._call_module_hook(trainer, "on_train_batch_start", batch, 0)
        arguments = list(trainer.fit_loop.epoch_loop._build_kwargs(OrderedDict(), batch, 0).values())
        if (training := self._training) is None:
            self._call_hook("training_step", *arguments)
            return
        optimizer = trainer.optimizers[0]

        def closure() -> Any:
            optimizer.zero_grad()
            output = training.run_for(optimizer, arguments)
            return output["loss"] if isinstance(output, dict) else output

        self._call_module_hook(trainer, "optimizer_step", 0, 0, trainer.strategy._lightning_optimizers[0], closure)


def search_stage(trainer: Any, stage: str, options: Options, proportions: Proportions) -> Report | None:
    """Search with the loaders that the stage's loop has set up. None if it has none."""
    combined = getattr(trainer, f"{stage}_loop")._combined_loader
    if combined is None:
        return None
    loaders = list(combined.flattened)
    searches: list[tuple[int | None, Any]]
    if stage == "fit":  # training takes a batch from each at once
        is_alone = combined.iterables is loaders[0]
        searches = [(None, loaders[0] if is_alone else LoaderGroup(combined.iterables, proportions))]
    else:
        searches = [(index if len(loaders) > 1 else None, loader) for index, loader in enumerate(loaders)]
    is_guarded = stage == "fit" and trainer.lightning_module.automatic_optimization
    training = TrainingStep(trainer, options, MicroBatchPolicy()) if is_guarded else None
    changes: dict[str, Any] = {} if stage == "fit" else {"mode": "eval", "effective_batch_size": None}
    if stage == "fit" and options.search.effective_batch_size is None:
        changes["accumulation_steps"] = trainer.accumulate_grad_batches
    settings = options.search.model_copy(update=changes)
    lengths = options.lengths if stage == "fit" else None
    name = options.sizing.batch_arg_name
    with _unobserved(trainer), ExitStack() as undo:
        reports = [
            search(_TrainerStep(trainer, stage, training, index, name, undo), loader, settings, lengths)
            for index, loader in searches
        ]
    # A loader that fits whole sets no bound on the others. With several ranks, all must choose alike.
    bound = [report for report in reports if report.limited_by != "data" or trainer.world_size > 1]
    return (min if bound else max)(bound or reports, key=lambda report: report.batch_size)


@contextmanager
def _unobserved(trainer: Any) -> Iterator[None]:
    loggers = [lightning_module_named(trainer, "loggers.logger").DummyLogger() for _ in trainer.loggers]
    with ExitStack() as stack:
        stack.enter_context(patched(trainer, "callbacks", []))
        stack.enter_context(
            patched(trainer, "profiler", lightning_module_named(trainer, "profilers").PassThroughProfiler())
        )
        stack.enter_context(patched(trainer.lightning_module, "log", lambda *args, **kwargs: None))
        stack.enter_context(patched(trainer, "_loggers", loggers))
        yield
