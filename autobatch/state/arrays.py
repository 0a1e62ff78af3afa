"""Copies of NumPy's arrays. They have no version counter, so only a copy shows that one has changed."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any


class SavedArrays:
    """The contents of some arrays."""

    def __init__(self, arrays: Iterable[Any]) -> None:
        self.arrays = list(arrays)
        self._copies = [array.copy() for array in self.arrays]

    def changed(self) -> list[Any]:
        return [array for array, _ in self._changes()]

    def restore(self) -> None:
        for array, copy in self._changes():
            array[...] = copy

    def _changes(self) -> list[tuple[Any, Any]]:
        pairs = zip(self.arrays, self._copies, strict=True)
        return [(now, saved) for now, saved in pairs if now.shape == saved.shape and now.tobytes() != saved.tobytes()]


def is_ndarray(thing: object) -> bool:
    return "numpy" in sys.modules and issubclass(type(thing), sys.modules["numpy"].ndarray)


def has_own_memory(array: Any) -> bool:
    """False for a view of a tensor, a file or shared memory, to which an optimizer or another process may write."""
    while is_ndarray(array):
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, bytes | bytearray | None)
