"""Backing up tensors that seldom change, such as frozen weights, only when they are about to."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakSet

from torch import Tensor

from autobatch.memory.storages import storages_of, tensors_among
from autobatch.state.backup import Backup, as_bytes
from autobatch.torch_internals import EagerOperatorMode, version_of, written_arguments


class CopyOnWrite:
    """Tensors that have no copy yet. Inside `watch()` each gets one before its first write, also through `.data`.

    Watching slows every operator down. Outside it, a write shows only afterwards, in the tensor's version counter.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.backup = tensors, Backup()
        self._versions = [(tensor, version_of(tensor)) for tensor in tensors if not tensor.is_inference()]

    def watch(self) -> AbstractContextManager[object]:
        if not self.tensors:
            return nullcontext()
        storages = WeakSet(storages_of(self.tensors))

        def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if written := list(written_arguments(operator, args, kwargs)):
                self.backup.add(
                    each for each in tensors_among(written) if any(map(storages.__contains__, storages_of([each])))
                )
            return operator(*args, **kwargs)

        return EagerOperatorMode(run)

    def copied(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if self._has_copy(tensor)]

    def samples(self) -> list[list[bytes]]:
        """The first bytes of each tensor, which show most writes that bypass torch. It waits for the device."""
        return [[bytes(as_bytes(each)[:256].tolist()) for each in storages_of([tensor])] for tensor in self.tensors]

    def lost(self, samples: list[list[bytes]] | None = None) -> list[Tensor]:
        """Those that have changed with no copy to put back."""
        changed = [tensor for tensor, version in self._versions if version_of(tensor) != version]
        if samples is not None:
            pairs = zip(self.tensors, samples, self.samples(), strict=True)
            changed += [tensor for tensor, before, now in pairs if before != now and all(before + now)]
        return [tensor for tensor in changed if not self._has_copy(tensor)]

    def _has_copy(self, tensor: Tensor) -> bool:
        return any(storage in self.backup for storage in storages_of([tensor]))
