"""The private Lightning names that the callback needs, and the check that they still exist."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from autobatch.errors import UnsupportedError

_NAMES = (
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_loggers",
    "strategy._lightning_optimizers",
    "lightning_module._current_fx_name",
    "lightning_module._call_batch_hook",
    "fit_loop.epoch_loop.val_loop._data_source.dataloader",
    *(f"fit_loop._data_source.{name}" for name in ("instance", "name", "is_module")),
    "lightning_module._on_before_batch_transfer",
    *(f"fit_loop.epoch_loop.{name}" for name in ("_batches_that_stepped", "_build_kwargs")),
    *(f"fit_loop.epoch_loop.automatic_optimization._make_{name}" for name in ("closure", "zero_grad_fn")),
    "fit_loop.epoch_loop.automatic_optimization.output_result_cls.from_training_step_output",
    *(
        f"{stage}_loop.{name}"
        for stage in ("fit", "validate", "test", "predict")
        for name in ("_combined_loader", "_data_fetcher", "_data_source.dataloader", "setup_data")
    ),
)
_FUNCTIONS = (
    ("trainer.call", "_call_strategy_hook"),
    ("trainer.call", "_call_lightning_module_hook"),
    ("loggers.utilities", "_log_hyperparams"),
)
_CLASSES_WITH_HOOKS = ("DataHooks", "ModelHooks", "LightningModule", "Callback")
STEP_HOOKS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}


def lightning_module_named(trainer: Any, name: str) -> Any:
    """A module of whichever of the two packages the Trainer is from."""
    home = next(base.__module__ for base in type(trainer).__mro__ if base.__module__.endswith(".trainer.trainer"))
    return importlib.import_module(f"{home.removesuffix('.trainer.trainer')}.{name}")


def check_private_names(trainer: Any) -> None:
    wanted = [(trainer, name) for name in _NAMES]
    wanted += [(lightning_module_named(trainer, module), name) for module, name in _FUNCTIONS]
    for owner, name in wanted:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise UnsupportedError(
                f"AutoBatch relies on {name}, a private name that this version of Lightning has moved. Upgrade "
                "autobatch, or use a Lightning that it lists as tested."
            ) from None


def call_strategy_hook(trainer: Any) -> Callable[..., Any]:
    """A function that calls a hook of the strategy by name, as Lightning's loops do."""
    return partial(lightning_module_named(trainer, "trainer.call")._call_strategy_hook, trainer)


def is_overridden(holder: object, name: str) -> bool:
    """Whether a module, a data module or a callback has a hook of its own. It may be any callable."""
    hook = getattr(holder, name, None)
    return hook is not None and getattr(hook, "__qualname__", "").partition(".")[0] not in _CLASSES_WITH_HOOKS
