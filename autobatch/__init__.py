"""Find the batch size that fits, and survive out-of-memory errors, in PyTorch."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "AutobatchError",
    "InvalidArgumentError",
    "NothingFitsError",
    "RankFailedError",
    "Report",
    "UnsupportedError",
    "UpdateInterruptedError",
    "budget_sampler",
    "checkpoint_activations",
    "custom_step",
    "estimate",
    "explain",
    "find_batch_size",
    "infer_step",
    "is_oom",
    "offload_activations",
    "register_oom_pattern",
    "reshard_and_cleanup",
    "resize_loader",
    "train_step",
    "tune",
]

if TYPE_CHECKING:
    from autobatch.data.loaders import resize_loader
    from autobatch.errors import (
        AutobatchError,
        InvalidArgumentError,
        NothingFitsError,
        RankFailedError,
        UnsupportedError,
        UpdateInterruptedError,
    )
    from autobatch.guard.decorators import custom_step, infer_step, train_step
    from autobatch.recovery.cleanup import reshard_and_cleanup
    from autobatch.recovery.oom import is_oom, register_oom_pattern
    from autobatch.report import Report
    from autobatch.report.explain import explain
    from autobatch.search.api import find_batch_size, tune
    from autobatch.search.budget import budget_sampler
    from autobatch.search.estimate import estimate
    from autobatch.strategies.offload import offload_activations
    from autobatch.strategies.remedies import checkpoint_activations
else:  # imported at first use, so that `autobatch --help` need not wait for torch
    _NAMES = {
        "data.loaders": "resize_loader",
        "guard.decorators": "custom_step infer_step train_step",
        "recovery.cleanup": "reshard_and_cleanup",
        "recovery.oom": "is_oom register_oom_pattern",
        "report": "Report",
        "report.explain": "explain",
        "search.api": "find_batch_size tune",
        "search.budget": "budget_sampler",
        "strategies.offload": "offload_activations",
        "strategies.remedies": "checkpoint_activations",
        "search.estimate": "estimate",
    }

    def __getattr__(name: str) -> object:
        if name in __all__:
            home = next((module for module, names in _NAMES.items() if name in names.split()), "errors")
            return getattr(importlib.import_module(f"autobatch.{home}"), name)
        if name in ("errors", "report"):
            return importlib.import_module(f"autobatch.{name}")
        raise AttributeError(f"module 'autobatch' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
