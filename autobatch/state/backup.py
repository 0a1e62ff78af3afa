"""Copies of tensors' contents."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Iterable, Iterator, MutableMapping
from typing import IO, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from autobatch.errors import AutobatchError
from autobatch.memory import host
from autobatch.memory.storages import storages_of

_CHUNK_BYTES = 16 * 2**20
_HOST_SHARE = 0.25
_HOST_MOST_BYTES = 16 * 2**30


class Backup:
    """Copies of whole storages, so that views and ties survive. It keeps none of the originals alive.

    With `on_device`, each copy lies beside its original. Otherwise an accelerator's go to host memory, up to a bound,
    and the CPU's and the rest go to a temporary file.
    """

    def __init__(self, *, on_device: bool = False) -> None:
        self._on_device = on_device
        self._copies: MutableMapping[UntypedStorage, tuple[int, Tensor | int]] = {}  # weak, once it holds any
        self._file: IO[bytes] | None = None
        self._host_room_bytes: float | None = None

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storage in self._copies

    def storages(self) -> list[UntypedStorage]:
        return list(self._copies)

    def add(self, tensors: Iterable[Tensor]) -> None:
        if storages := storages_of(tensors):
            self.add_storages(storages)

    def add_storages(self, storages: Iterable[UntypedStorage]) -> None:
        copies = self._copies = self._copies or WeakKeyDictionary()
        for storage in storages:
            if (nbytes := storage.nbytes()) and storage not in copies:
                copies[storage] = nbytes, self._copy_of(storage)

    def discard(self, tensors: Iterable[Tensor]) -> None:
        for storage in storages_of(tensors) if self._copies else ():
            self._copies.pop(storage, None)

    def _copy_of(self, storage: UntypedStorage) -> Tensor | int:
        if self._on_device:
            return as_bytes(storage).clone()
        return as_bytes(storage).cpu() if self._take_host_room(storage) else self._write(storage)

    def view_of(self, tensor: Tensor) -> Tensor:
        """The saved contents of a dense tensor, from a copy on the device."""
        copy: Any = self._copies[tensor.untyped_storage()][1]
        return tensor.new_empty(0).set_(copy.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def restore(self) -> None:
        for storage, (nbytes, copy) in list(self._copies.items()):
            if storage.nbytes() < nbytes:
                storage.resize_(nbytes)
            if isinstance(copy, Tensor):
                # Borrowed memory may be a read-only mapping, so it is written only if it has changed.
                if (target := as_bytes(storage)[:nbytes]).is_cpu and not storage.resizable() and target.equal(copy):
                    continue
                target.copy_(copy)
            elif self._file is not None:
                self._file.seek(copy)
                for start, length in _chunks(nbytes):
                    _read_chunk(self._file, storage, start, length)

    def close(self) -> None:
        self._copies = {}
        if self._file is not None:
            self._file.close()

    def _take_host_room(self, storage: UntypedStorage) -> bool:
        if storage.device.type == "cpu":
            return False
        if self._host_room_bytes is None:
            self._host_room_bytes = min(host.own_share_bytes() * _HOST_SHARE, _HOST_MOST_BYTES)
        self._host_room_bytes -= storage.nbytes()
        return self._host_room_bytes >= 0

    def _write(self, storage: UntypedStorage) -> int:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="autobatch-")  # noqa: SIM115
            offset = self._file.seek(0, 2)
            for start, length in _chunks(storage.nbytes()):
                chunk = as_bytes(storage)[start : start + length].cpu()
                self._file.write(_host_view(chunk.data_ptr(), length))
            self._file.flush()
        except OSError as error:
            raise AutobatchError(
                f"The copy of the model that autobatch restores from could not be written to {tempfile.gettempdir()}: "
                f"{error}. Free some space there, or set TMPDIR to a larger disk."
            ) from error
        return offset


def _chunks(nbytes: int) -> Iterator[tuple[int, int]]:
    return ((start, min(_CHUNK_BYTES, nbytes - start)) for start in range(0, nbytes, _CHUNK_BYTES))


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _host_view(address: int, length: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * length).from_address(address)).cast("B")


def _read_chunk(file: IO[bytes], storage: UntypedStorage, start: int, length: int) -> None:
    if storage.device.type != "cpu":
        as_bytes(storage)[start : start + length].copy_(
            torch.frombuffer(bytearray(file.read(length)), dtype=torch.uint8)
        )
        return
    view = _host_view(storage.data_ptr() + start, length)
    if storage.resizable():
        file.readinto(view)  # type: ignore[attr-defined]
    elif (saved := file.read(length)) != view.tobytes():  # borrowed memory may be a read-only mapping
        view[:] = saved
