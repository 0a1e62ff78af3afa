"""The host's memory, when the model runs on the CPU."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import Tensor, UntypedStorage

from autobatch.memory import host, profiler
from autobatch.memory.counter import StorageCounter
from autobatch.memory.device import DeviceMemory, Usage
from autobatch.memory.forecast import Trace
from autobatch.memory.storages import live_storages

_RESERVATION_STEP = 0.002


class CpuMemory(DeviceMemory):
    """CPU memory, measured with the profiler or, while the user is profiling, by counting storages."""

    fragments = False

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._storages: list[tuple[weakref.ref[UntypedStorage], int]] = []
        self._in_use_bytes: int | None = None
        self._limit_bytes: int | None = None
        self._total_bytes = self._granted_bytes = 0
        self._counter: StorageCounter | None = None
        self._is_tracing = False
        self._restart_profiler: Callable[[], None] | None = None
        self._update_bytes: tuple[int, int] | None = None  # what the first traced update kept, and its peak

    def total_bytes(self) -> int:
        self._total_bytes = self._total_bytes or host.total_bytes()  # each reading opens the cgroups' files
        return self._total_bytes

    def limit_bytes(self) -> int:
        if self._limit_bytes is None:
            self._limit_bytes = self.in_use_bytes() + host.own_share_bytes()
        return self._limit_bytes

    def in_use_bytes(self) -> int:
        return self._count(()) if self._in_use_bytes is None else self._in_use_bytes

    def collect_if_needed(self, known: Sequence[Tensor], limit_bytes: int | None) -> None:
        self._count(known)
        super().collect_if_needed(known, limit_bytes)

    def _count(self, known: Sequence[Tensor]) -> int:
        self._storages = [(weakref.ref(storage), storage.nbytes()) for storage in live_storages(self.device, known)]
        self._in_use_bytes = sum(nbytes for _, nbytes in self._storages)
        return self._in_use_bytes

    def tested_limit_bytes(self, wanted_bytes: int) -> int:
        """Find a limit that nothing reports (`ulimit`, strict overcommit) by reserving memory until it is refused.

        The pages are never touched, so this costs one refusal where bisecting would cost several whole steps.
        """
        start, enough = self.in_use_bytes(), min(wanted_bytes, self.limit_bytes())
        held = start + _reservable(enough - start, self._granted_bytes - start, _RESERVATION_STEP)
        if held < enough:
            self._limit_bytes = held
        self._granted_bytes = held
        return self.limit_bytes()

    def free_bytes(self, wanted_bytes: int) -> int:
        return _reservable(min(wanted_bytes, host.own_share_bytes()), 0, 0.01)

    def capped(self, budget_bytes: int | None) -> AbstractContextManager[None]:
        # The system's limit counts more than tensors, so it only protects the host. Trials measure the budget.
        return host.growth_capped(host.available_bytes())

    @contextmanager
    def measure(self, *, trace: bool = False) -> Iterator[Usage]:
        usage, recorded = Usage(), Trace(self.in_use_bytes())
        self._counter = StorageCounter(self.device, recorded) if profiler.is_busy() else None
        self._is_tracing = trace and self._counter is None
        try:
            watching = self._counter.watch() if self._counter else profiler.recording(recorded, name_operators=trace)
            with watching as restart:
                self._restart_profiler = None if self._counter else restart
                yield usage
        finally:
            self._restart_profiler = None
            if self._counter:
                self._counter.trace = None
                self._counter = None
            if self._is_tracing and profiler.UPDATE in recorded.operators:
                self._update_bytes = recorded.summarize(recorded.operators.index(profiler.UPDATE), self._update_bytes)
            self._is_tracing = False
            usage.peak_bytes = usage.tensor_peak_bytes = recorded.peak_bytes()
            usage.trace = recorded if trace else None

    def loading(self) -> AbstractContextManager[object]:
        mark = self._counter.as_one_operator if self._counter else torch.autograd.profiler.record_function
        return mark(profiler.LOADING)

    def run_update(self, update: Callable[[], object]) -> None:
        if self._restart_profiler is not None:
            self._restart_profiler()
        if not self._is_tracing:
            update()
            return
        try:
            with profiler.as_one_operator(profiler.UPDATE):
                torch.empty(1, device=self.device)  # marks its place among the allocations
                if self._update_bytes is None:
                    update()
        except BaseException:
            self._is_tracing = False  # half an update must not stand for later ones
            raise

    def labelled(self, owner: str) -> AbstractContextManager[object]:
        return nullcontext() if self._counter else torch.autograd.profiler.record_function(profiler.OWNER + owner)

    def release(self, generation: int = 2) -> int:
        gc.collect(generation)
        if generation == 2:
            host.trim_heap()
        if self._storages:
            self._in_use_bytes = sum(nbytes for storage, nbytes in self._storages if storage() is not None)
        return 0


def _reservable(wanted_bytes: int, known_bytes: int, precision: float) -> int:
    """How much of that can be allocated. The `known_bytes` were granted before, and are taken in a few large steps."""
    reserved, held = [], 0
    with suppress(RuntimeError, MemoryError):
        while held < wanted_bytes:
            nbytes = min(max(int(held * precision), (known_bytes - held) // 8, 2048), wanted_bytes - held)
            reserved.append(torch.empty(nbytes, dtype=torch.uint8, device="cpu"))
            held += nbytes
    return held
