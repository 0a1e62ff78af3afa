"""Giving a size to a stage's loaders, and to the attributes from which users build them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autobatch.data.loaders import resize_loader
from autobatch.integrations.lightning.internals import lightning_module_named


def resized(trainer: Any, loaders: Any, batch_size: int) -> Any:
    combined_type = lightning_module_named(trainer, "utilities").CombinedLoader
    if isinstance(loaders, combined_type):
        return combined_type(resized(trainer, loaders.iterables, batch_size), loaders._mode)
    if isinstance(loaders, Mapping):
        return {name: resized(trainer, loader, batch_size) for name, loader in loaders.items()}
    if type(loaders) in (list, tuple):
        return type(loaders)(resized(trainer, loader, batch_size) for loader in loaders)
    # One that was built from the updated attribute needs no rebuilding, and may not allow it.
    holders = (loaders, getattr(loaders, "batch_sampler", None), getattr(loaders, "dataset", None))
    current = next((size for holder in holders if (size := getattr(holder, "batch_size", None)) is not None), None)
    return loaders if current == batch_size else resize_loader(loaders, batch_size)


def set_attributes(trainer: Any, name: str, batch_size: int) -> None:
    """On the module and the data module, wherever the attribute or the hyperparameter exists."""
    for owner in (trainer.lightning_module, trainer.datamodule):
        attribute = getattr(type(owner), name, None)
        if hasattr(owner, name) and not (isinstance(attribute, property) and attribute.fset is None):
            setattr(owner, name, batch_size)
        # Loggers are given the initial ones.
        for hyperparameters in (getattr(owner, "hparams", {}), getattr(owner, "_hparams_initial", {})):
            if name in hyperparameters:
                hyperparameters[name] = batch_size
