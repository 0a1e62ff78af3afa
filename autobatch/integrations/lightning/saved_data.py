"""Undoing what a module's start hooks do to the data in trials, such as moving a curriculum on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autobatch.search.datasets import held_by
from autobatch.state.variables import SavedVariables


class SavedData:
    """The attributes of data sets, samplers, collate functions and the data module, as they were before the hooks.

    They are put back only if the hooks change them, since reading samples may replace a file that it has closed.
    """

    def __init__(self, loaders: list[Any], datamodule: object) -> None:
        names = ("dataset", "collate_fn", "sampler", "batch_sampler")
        self._starts = [getattr(loader, name, None) for loader in loaders for name in names]
        self._attributes = getattr(datamodule, "__dict__", {})
        self._saved: SavedVariables | None = None

    @contextmanager
    def changed_by_hooks(self) -> Iterator[None]:
        self.close()
        own = [value for name, value in self._attributes.items() if name != "trainer"]
        things = [self._attributes, *held_by([*self._starts, *own])]
        self._saved = saved = SavedVariables(things, long_ids=set(map(id, things)))
        yield
        self._saved = saved if saved.changes() else None

    def close(self) -> None:
        if self._saved is not None:
            self._saved.restore(only_results=False)
