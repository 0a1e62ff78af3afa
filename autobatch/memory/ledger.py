"""Counting tensor memory from Python, one operator at a time. It misses the scratch memory inside kernels."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autobatch.forecast import BETWEEN_OPERATORS, Event, Trace
from autobatch.memory.storages import storages_of


class OperatorWatch(TorchDispatchMode):
    """Runs each operator through `around(name, call, inputs)`."""

    supports_higher_order_operators = True

    def __init__(self, around: Callable[[str, Callable[[], Any], Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(func.__name__, lambda: func(*args, **(kwargs or {})), (args, kwargs))


class Ledger:
    """The storages that operators create while `watch()` is entered, and those given to `add`, until they die."""

    def __init__(self, device: torch.device, trace: Trace | None = None) -> None:
        self.device = device
        self.trace = trace
        self.held_bytes = 0
        self.opaque = False  # while set, operators add to the last entry of the trace
        self._entries: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}

    def watch(self) -> OperatorWatch:
        return OperatorWatch(self._run)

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

    def grew(self, nbytes: int) -> None:
        """Called after an operator has allocated."""

    def _remove(self, key: int) -> None:
        _, nbytes = self._entries.pop(key, (None, 0))
        self.held_bytes -= nbytes
        if self.trace is not None and nbytes:
            self.trace.events.append(Event(BETWEEN_OPERATORS, key, -nbytes))

    def _storages(self, values: Any) -> list[torch.UntypedStorage]:
        return storages_of((leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)), self.device)

    def _run(self, name: str, call: Callable[[], Any], inputs: Any) -> Any:
        if self.trace is not None and not self.opaque:
            self.trace.operators.append(name)
        # `torch.tensor(...)` allocates first and then shows its result as the input of this operator.
        given = set() if name.startswith("lift_fresh") else {id(storage) for storage in self._storages(inputs)}
        result = call()
        before = self.held_bytes
        for storage in self._storages(result):
            entry = self._entries.get(id(storage))
            if (id(storage) not in given) if entry is None else (entry[1] != storage.nbytes()):
                self.add(storage)
        if self.held_bytes > before:
            self.grew(self.held_bytes - before)
        return result
