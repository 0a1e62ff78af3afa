"""Rebuilding a loader with another batch size."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from autobatch.data.structure import Path
from autobatch.errors import InvalidArgumentError
from autobatch.settings import Keywords

logger = logging.getLogger("autobatch")
Loader = TypeVar("Loader", bound=DataLoader[Any])
_BATCHING = {"self", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}


def resize_loader(loader: Loader, batch_size: int) -> Loader:
    """A loader of the same class and settings, sharing the data set and sampler, that yields `batch_size` samples.

    The new loader starts at the beginning of an epoch. The old one is left as it was.
    """
    batch_size = Keywords.checked(batch_size=batch_size).batch_size
    if not isinstance(loader, DataLoader):
        raise InvalidArgumentError(
            f"resize_loader needs a DataLoader, not a {type(loader).__name__}. "
            f"Build the batches again with {batch_size} samples each."
        )
    if is_prepared(loader):
        raise InvalidArgumentError(
            "This loader came from Accelerate's prepare(), which has already dealt its batches out to the ranks. "
            f"Resize the original: accelerator.prepare(autobatch.resize_loader(original_loader, {batch_size}))."
        )
    batching = _batching(loader, batch_size)
    try:
        resized = type(loader)(**_arguments(loader, batching))
    except TypeError as error:
        raise _cannot_rebuild(loader, batch_size, f"its constructor refused the loader's settings ({error})") from error
    if getattr(resized.batch_sampler, "batch_size", None) != batch_size:
        raise _cannot_rebuild(loader, batch_size, "its constructor does not use the batch size that it is given")
    _warn_of_old_size(resized, getattr(loader.batch_sampler, "batch_size", None), batch_size)
    return resized


def _warn_of_old_size(resized: DataLoader[Any], old_size: int | None, batch_size: int) -> None:
    """A sampler may put each batch's samples in a row, as those that draw a few of each class do."""
    for part in (getattr(resized.batch_sampler, "sampler", None), resized.dataset, resized.collate_fn):
        if isinstance(size := getattr(part, "batch_size", None), int) and size == old_size != batch_size:
            text = (
                "The loader now has batches of %d, but its %s still has batch_size=%d. If that arranges the samples "
                "for batches of its size, make it again with the new one."
            )
            logger.warning(text, batch_size, type(part).__name__, size)


class Proportions:
    """The batch sizes that the user gave loaders from each of which a step gets a batch, by their place in it.

    A batch size stands for that of the loader which had `reference`, or else for the smallest.
    """

    def __init__(self, sizes: Mapping[Path, int], reference: int | None = None) -> None:
        self._sizes = sizes
        self.reference = reference if reference in sizes.values() else min(sizes.values(), default=None)

    def rows_of(self, path: Path, batch_size: int) -> int:
        """What one loader gives at this batch size."""
        return max(round(batch_size * self._ratio(path)), 1)

    def size_for(self, path: Path, rows: int) -> int:
        """The batch size at which one loader gives this many."""
        return max(int(rows / self._ratio(path)), 1)

    def _ratio(self, path: Path) -> float:
        return self._sizes[path] / self.reference if self.reference and path in self._sizes else 1


def is_prepared(loader: object) -> bool:
    """Whether Accelerate has wrapped the loader. It fakes `__class__`, so `isinstance` cannot tell."""
    return "base_dataloader" in getattr(loader, "__dict__", {})


def is_shard(batch_sampler: object) -> bool:
    """Whether it is the wrapper with which Accelerate deals another sampler's batches out to the ranks."""
    return type(batch_sampler).__name__ == "BatchSamplerShard"


def _batching(loader: DataLoader[Any], batch_size: int) -> dict[str, Any]:
    batch_sampler = loader.batch_sampler
    if batch_sampler is None:
        raise _cannot_rebuild(loader, batch_size, "it has batch_size=None, so its data set makes the batches")
    if isinstance(loader.dataset, IterableDataset):
        return {"batch_size": batch_size, "drop_last": loader.drop_last}
    if loader.batch_size is not None:
        return {"batch_size": batch_size, "drop_last": loader.drop_last, "sampler": loader.sampler}
    if type(batch_sampler) is not BatchSampler:
        reason = f"its batch_sampler, a {type(batch_sampler).__name__}, decides the batches in its own way"
        raise _cannot_rebuild(loader, batch_size, reason)
    return {"batch_sampler": BatchSampler(batch_sampler.sampler, batch_size, batch_sampler.drop_last)}


def _arguments(loader: DataLoader[Any], batching: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments, read back from the attributes of the same names."""
    parameters = dict(inspect.signature(type(loader).__init__).parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        parameters = {**inspect.signature(DataLoader.__init__).parameters, **parameters}
    arguments = dict(batching)
    for name, parameter in parameters.items():
        if name in _BATCHING or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        stored = next((stored for stored in (name, f"_{name}") if hasattr(loader, stored)), None)
        if stored is None:
            size = batching.get("batch_size") or batching["batch_sampler"].batch_size
            raise _cannot_rebuild(loader, size, f"it does not keep its argument {name!r} as an attribute")
        arguments[name] = getattr(loader, stored)
    return arguments


def _cannot_rebuild(loader: object, batch_size: int, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"This {type(loader).__name__} cannot be resized: {reason}. Build it again with a batch size of {batch_size}."
    )
