"""Giving a size to a stage's loaders, and to the attributes from which users build them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from autobatch.data.loaders import resize_loader
from autobatch.data.structure import leaves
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


def size_of(loaders: Any) -> int | None:
    """The batch size of the first loader that states one."""
    return next(
        (size for loader in _each(loaders) if isinstance(size := getattr(loader, "batch_size", None), int)), None
    )


def drops_samples(loaders: Any) -> bool:
    return any(getattr(getattr(loader, "batch_sampler", None), "drop_last", False) for loader in _each(loaders))


def _each(loaders: Any) -> list[Any]:
    return [loader for _, loader in leaves(getattr(loaders, "iterables", loaders))]


def attribute_of(trainer: Any, name: str) -> Any:
    return next((get() for get, _ in _places(trainer, name)), None)


def set_attributes(trainer: Any, name: str, batch_size: int) -> None:
    """On the module and the data module, wherever the attribute or the hyperparameter exists."""
    for _, assign in _places(trainer, name):
        assign(batch_size)


@contextmanager
def attributes_set(trainer: Any, name: str, batch_size: int | None) -> Iterator[None]:
    """The same for a while, since steps and loaders may read it. None changes nothing."""
    before = [] if batch_size is None else [(assign, get()) for get, assign in _places(trainer, name)]
    try:
        for assign, _ in before:
            assign(batch_size)
        yield
    finally:
        for assign, value in before:
            assign(value)


def _places(trainer: Any, name: str) -> Iterator[tuple[Callable[[], Any], Callable[[Any], None]]]:
    for owner in (trainer.datamodule, trainer.lightning_module):
        attribute = getattr(type(owner), name, None)
        if hasattr(owner, name) and not (isinstance(attribute, property) and attribute.fset is None):
            yield partial(getattr, owner, name), partial(setattr, owner, name)
        # Loggers are given the initial ones.
        for hyperparameters in (getattr(owner, "hparams", {}), getattr(owner, "_hparams_initial", {})):
            if name in hyperparameters:
                yield partial(hyperparameters.get, name), partial(hyperparameters.__setitem__, name)
