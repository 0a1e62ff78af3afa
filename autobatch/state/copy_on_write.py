"""Backing up tensors that seldom change, such as frozen weights, only when they are about to."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from autobatch.memory.storages import storages_of, tensors_among
from autobatch.state.backup import Backup, as_bytes
from autobatch.torch_internals import EagerOperatorMode, version_of, written_arguments


class CopyOnWrite:
    """Tensors that have no copy yet. Inside `watch()` each gets one before its first write, also through `.data`.

    Watching slows every operator down. Outside it, a write shows only afterwards, in the tensor's version counter.
    """

    def __init__(self, tensors: list[Tensor], backup: Backup | None = None) -> None:
        self.tensors, self.backup = tensors, backup or Backup()
        self.released_after_writes: list[Tensor] = []
        self._versions = {id(each): (each, version_of(each)) for each in tensors if not each.is_inference()}
        self._owner_ids: MutableMapping[UntypedStorage, list[int]] = {}  # weak, once they are watched
        self._copied_ids: set[int] = set()  # a tensor may have got other `.data` since its write

    def watch(self) -> AbstractContextManager[object]:
        if not self.tensors:
            return nullcontext()
        self._owner_ids = WeakKeyDictionary()
        for tensor in self.tensors:
            for storage in storages_of([tensor]):
                self._owner_ids.setdefault(storage, []).append(id(tensor))

        def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if written := list(written_arguments(operator, args, kwargs)):
                for storage in filter(self._owner_ids.__contains__, storages_of(tensors_among(written))):
                    self.backup.add_storages([storage])
                    self._copied_ids.update(self._owner_ids[storage])
            return operator(*args, **kwargs)

        return EagerOperatorMode(run)

    def release(self, tensors: list[Tensor]) -> None:
        """From now on, what happens to these tensors stands."""
        known = filter(None, (self._versions.pop(id(each), None) for each in tensors))
        self.released_after_writes += [each for each, version in known if version_of(each) != version]
        self.backup.discard(tensors)
        for storage in storages_of(tensors) if self._owner_ids else ():
            self._owner_ids.pop(storage, None)

    def copied(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if self._has_copy(tensor)]

    def samples(self) -> list[list[bytes]]:
        """The first bytes of each tensor, which show most writes that bypass torch. It waits for the device."""
        return [[bytes(as_bytes(each)[:256].tolist()) for each in storages_of([tensor])] for tensor in self.tensors]

    def lost(self, samples: list[list[bytes]] | None = None) -> list[Tensor]:
        """Those that have changed with no copy to put back."""
        changed = [tensor for tensor, version in self._versions.values() if version_of(tensor) != version]
        if samples is not None:
            pairs = zip(self.tensors, samples, self.samples(), strict=True)
            changed += [tensor for tensor, before, now in pairs if before != now and all(before + now)]
        return [tensor for tensor in changed if not self._has_copy(tensor)]

    def _has_copy(self, tensor: Tensor) -> bool:
        return id(tensor) in self._copied_ids
