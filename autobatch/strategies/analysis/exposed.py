"""Noticing writes to a tensor's memory that no operator shows, as through a NumPy array that shares it."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from autobatch.memory.storages import storages_of
from autobatch.strategies.analysis.fingerprints import checksum_of


class ExposedMemory:
    """The storages on the host that code outside torch can write to, each with a checksum of what it held."""

    def __init__(self) -> None:
        self._checksums: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()

    def add(self, storages: Iterable[UntypedStorage]) -> None:
        self._checksums.update({each: _checksum(each) for each in storages if each.device.type == "cpu"})

    def take_changed(self, tensors: Iterable[Tensor]) -> list[UntypedStorage]:
        """Those of the tensors' storages that have changed since they were added, or last taken."""
        exposed = [each for each in storages_of(tensors) if each in self._checksums] if self._checksums else []
        changed = {each: now for each in exposed if (now := _checksum(each)) != self._checksums[each]}
        self._checksums.update(changed)
        return list(changed)


def _checksum(storage: UntypedStorage) -> str:
    return checksum_of(storage.data_ptr(), storage.nbytes())
