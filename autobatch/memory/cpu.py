"""The host's memory, when the model runs on the CPU."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import Tensor, UntypedStorage

from autobatch.forecast import Trace
from autobatch.memory import host, profiler
from autobatch.memory.device import DeviceMemory, Usage
from autobatch.memory.ledger import Ledger
from autobatch.memory.storages import live_storages

_BALLAST_STEP = 0.002


class CpuMemory(DeviceMemory):
    fragments = False

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._stock: list[tuple[weakref.ref[UntypedStorage], int]] = []
        self._in_use_bytes: int | None = None
        self._limit_bytes: int | None = None
        self._granted_bytes = 0
        self._ledger: Ledger | None = None

    def total_bytes(self) -> int:
        return host.total_bytes()

    def limit_bytes(self) -> int:
        if self._limit_bytes is None:
            self._limit_bytes = self.in_use_bytes() + host.available_bytes()
        return self._limit_bytes

    def in_use_bytes(self) -> int:
        return self._count(()) if self._in_use_bytes is None else self._in_use_bytes

    def take_stock(self, known: Sequence[Tensor], limit_bytes: int | None) -> None:
        self._count(known)
        super().take_stock(known, limit_bytes)

    def _count(self, known: Sequence[Tensor]) -> int:
        self._stock = [(weakref.ref(storage), storage.nbytes()) for storage in live_storages(self.device, known)]
        self._in_use_bytes = sum(nbytes for _, nbytes in self._stock)
        return self._in_use_bytes

    def tested_limit_bytes(self, wanted_bytes: int) -> int:
        """Find a limit that nothing reports (`ulimit`, strict overcommit) by reserving memory until it is refused.

        The pages are never touched, so this costs one refusal where bisecting would cost several whole steps.
        """
        start = held = self.in_use_bytes()
        enough = min(wanted_bytes, self.limit_bytes())
        ballast = []
        with suppress(RuntimeError, MemoryError):
            while held < enough:
                # What was granted before is taken in a few large steps.
                nbytes = max(int((held - start) * _BALLAST_STEP), (self._granted_bytes - held) // 8, 2048)
                ballast.append(torch.empty(min(nbytes, enough - held), dtype=torch.uint8, device=self.device))
                held += ballast[-1].nbytes
        if held < enough:
            self._limit_bytes = held
        self._granted_bytes = held
        return self.limit_bytes()

    def capped(self, budget_bytes: int | None) -> AbstractContextManager[None]:
        # The system counts more than tensors, so it guards only the host. The budget is held to by measuring.
        return host.growth_capped(host.available_bytes())

    @contextmanager
    def measure(self, *, trace: bool = False) -> Iterator[Usage]:
        usage, recorded = Usage(), Trace(self.in_use_bytes())
        self._ledger = Ledger(self.device, recorded) if profiler.is_busy() else None
        try:
            with self._ledger.watch() if self._ledger else profiler.recording(recorded, name_operators=trace):
                yield usage
        finally:
            if self._ledger:
                self._ledger.trace = None
                self._ledger = None
            usage.peak_bytes = usage.tensor_peak_bytes = recorded.peak_bytes()
            usage.trace = recorded if trace else None

    @contextmanager
    def loading(self) -> Iterator[None]:
        ledger = self._ledger
        if ledger is None or ledger.trace is None:
            with torch.autograd.profiler.record_function(profiler.LOADING):
                yield
            return
        ledger.trace.operators.append(profiler.LOADING)
        ledger.opaque = True
        try:
            yield
        finally:
            ledger.opaque = False

    def labelled(self, owner: str) -> AbstractContextManager[object]:
        return nullcontext() if self._ledger else torch.autograd.profiler.record_function(profiler.OWNER + owner)

    def release(self) -> None:
        super().release()
        host.trim_heap()
        if self._stock:
            self._in_use_bytes = sum(nbytes for storage, nbytes in self._stock if storage() is not None)
