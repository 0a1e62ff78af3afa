"""Counting tensor memory from Python, one operator at a time. It misses the scratch memory inside kernels."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autobatch.memory.forecast import BETWEEN_OPERATORS, Event, Trace
from autobatch.memory.storages import storages_of, tensors_among
from autobatch.torch_internals import OperatorMode


class StorageCounter:
    """A count of the live storages that operators created inside `watch()`, or that were given to `add`."""

    def __init__(self, device: torch.device, trace: Trace | None = None) -> None:
        self.device = device
        self.trace = trace
        self.held_bytes = 0
        self._is_opaque = False
        self._entries: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}

    def watch(self) -> OperatorMode:
        return OperatorMode(self._run)

    def add(self, storage: torch.UntypedStorage) -> None:
        key, nbytes = id(storage), storage.nbytes()
        self._remove(key)
        self._entries[key] = weakref.ref(storage, lambda _: self._remove(key)), nbytes
        self.held_bytes += nbytes
        if self.trace is not None and nbytes:
            self.trace.events.append(Event(len(self.trace.operators) - 1, key, nbytes))

    def recount(self) -> None:
        """Catch up with storages that were resized in place, as FSDP's are."""
        for reference, nbytes in list(self._entries.values()):
            if (storage := reference()) is not None and storage.nbytes() != nbytes:
                self.add(storage)

    @contextmanager
    def as_one_operator(self, name: str) -> Iterator[None]:
        """For the drawing of a batch, whose operators differ in number from one batch size to the next."""
        if self.trace is not None:
            self.trace.operators.append(name)
        self._is_opaque = True
        try:
            yield
        finally:
            self._is_opaque = False

    def grew(self, nbytes: int) -> None:
        """Called after an operator has allocated."""

    def _remove(self, key: int) -> None:
        _, nbytes = self._entries.pop(key, (None, 0))
        self.held_bytes -= nbytes
        if self.trace is not None and nbytes:
            self.trace.events.append(Event(BETWEEN_OPERATORS, key, -nbytes))

    def _storages(self, values: Any) -> list[torch.UntypedStorage]:
        return storages_of(tensors_among(values), self.device)

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, inputs = operator.__name__, (args, kwargs)
        if self.trace is not None and not self._is_opaque:
            self.trace.operators.append(name)
        # `torch.tensor(...)` allocates first and then shows its result as the input of this operator.
        given = set() if name.startswith("lift_fresh") else {id(storage) for storage in self._storages(inputs)}
        result = self._call(operator, args, kwargs)
        before = self.held_bytes
        for storage in self._storages(result):
            entry = self._entries.get(id(storage))
            if (id(storage) not in given) if entry is None else (entry[1] != storage.nbytes()):
                self.add(storage)
        if self.held_bytes > before:
            self.grew(self.held_bytes - before)
        return result
