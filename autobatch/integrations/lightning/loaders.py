"""Giving a size to a stage's loaders, and to the attributes from which users build them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from autobatch.data.loaders import Proportions, resize_loader
from autobatch.data.structure import Path, leaves, map_with_paths
from autobatch.integrations.lightning.internals import lightning_module_named


def resized(trainer: Any, loaders: Any, batch_size: int, proportions: Proportions) -> Any:
    combined_type = lightning_module_named(trainer, "utilities").CombinedLoader
    if isinstance(loaders, combined_type):
        return combined_type(resized(trainer, loaders.iterables, batch_size, proportions), loaders._mode)

    def resize(path: Path, loader: Any) -> Any:
        rows = proportions.rows_of(path, batch_size)
        if isinstance(loader, combined_type):
            return resized(trainer, loader, rows, Proportions({}))
        # One that was built from the updated attribute needs no rebuilding, and may not allow it.
        return loader if _stated_size(loader) == rows else resize_loader(loader, rows)

    return map_with_paths(resize, loaders)


def stated_sizes(loaders: Any) -> dict[Path, int]:
    sizes = {path: _stated_size(each) for path, each in leaves(getattr(loaders, "iterables", loaders))}
    return {path: size for path, size in sizes.items() if isinstance(size, int)}


def _stated_size(loader: Any) -> Any:
    holders = (loader, getattr(loader, "batch_sampler", None), getattr(loader, "dataset", None))
    return next((size for holder in holders if (size := getattr(holder, "batch_size", None)) is not None), None)


def drops_samples(loaders: Any) -> bool:
    return any(getattr(getattr(loader, "batch_sampler", None), "drop_last", False) for loader in loaders_among(loaders))


def loaders_among(loaders: Any) -> list[Any]:
    return [loader for _, loader in leaves(getattr(loaders, "iterables", loaders))]


def drop_loaders(loop: Any) -> None:
    """Have the loop ask for its loaders again."""
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader = loop._data_fetcher = None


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
