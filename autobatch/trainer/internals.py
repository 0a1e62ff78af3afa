"""Reaching into a Trainer, and undoing it."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from autobatch.errors import UnsupportedError

_NAMES = (
    "_checkpoint_connector._restore_modules_and_callbacks",
    "strategy._lightning_optimizers",
    "lightning_module._current_fx_name",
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
STEP_HOOKS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_ABSENT = object()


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


def strategy_hook(trainer: Any) -> Callable[..., Any]:
    """Calls a hook of the strategy as the loops do, and undoes what they leave behind after an error."""
    call = lightning_module_named(trainer, "trainer.call")._call_strategy_hook

    def call_hook(name: str, *args: Any) -> Any:
        with undone_on_error(trainer.lightning_module):
            return call(trainer, name, *args)

    return call_hook


@contextmanager
def undone_on_error(module: Any) -> Iterator[None]:
    """A wrapper that fails before it reaches the module leaves `forward` redirected to the step."""
    forward, hook_name = vars(module).get("forward", _ABSENT), module._current_fx_name
    try:
        yield
    except BaseException:
        _put(module, "forward", forward)
        module._current_fx_name = hook_name
        raise


@contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object its own value for an attribute or a method, for a while."""
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        _put(owner, name, before)


def _put(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
