"""Noticing that an attempt has changed or used up its batch, which then cannot be run again."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from torch import Tensor

from autobatch.data.containers import tensors_inside
from autobatch.data.cycles import stored_in
from autobatch.data.layouts import likeliest_rows
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import name_of, tensors_in
from autobatch.errors import AutobatchError
from autobatch.torch_internals import version_of

logger = logging.getLogger("autobatch")


class WatchedInputs:
    """The version counters of a batch's tensors, and the iterators in it."""

    def __init__(self, batch: Batch) -> None:
        tensors = batch.tensors + [(path, each) for path, leaf in batch.objects for each in _tensors_of(leaf)]
        self._batch = batch
        self._versions = [(path, tensor, version_of(tensor)) for path, tensor in tensors if not tensor.is_inference()]
        self._iterator = next((name_of(path) for path, leaf in batch.objects if isinstance(leaf, Iterator)), None)

    def _changed(self) -> str | None:
        return next((name_of(path) for path, tensor, version in self._versions if version_of(tensor) != version), None)

    def warn_if_unfit_for_retry(self) -> None:
        batch = self._batch
        has_rows = self._versions or batch.splitter.split or likeliest_rows(batch.data)
        if not has_rows and any(each.ndim for each in tensors_in((batch.args, batch.kwargs))):
            logger.warning(
                "The step's first argument is taken for the batch, but no rows are found in this %s, so the step "
                "cannot be split. If the batch is another argument, put it first.",
                type(batch.data).__name__,
            )
        if name := self._changed():
            logger.warning("The step changes %s in place, so it cannot be retried. Change a copy.", name)
        if self._iterator:
            logger.warning("%s is an iterator, so the step cannot be retried. Pass a list.", self._iterator)

    def raise_if_changed(self, message: str) -> None:
        if name := self._changed():
            raise AutobatchError(
                f"The step ran out of memory after changing {name} in place, so the batch cannot be redone. Change a "
                f"copy instead. The error was: {message}"
            )
        if self._iterator:
            raise AutobatchError(
                f"The step ran out of memory, and cannot be redone because {self._iterator} is an iterator, which may "
                f"be partly used up. Pass a list instead. The error was: {message}"
            )


def _tensors_of(leaf: object) -> list[Tensor]:
    return tensors_inside(leaf) or tensors_in((*stored_in(leaf), getattr(leaf, "__dict__", None)))
