"""CUDA and ROCm memory, through torch's caching allocator."""

from __future__ import annotations

import platform
import socket
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from autobatch.memory import cuda_internals
from autobatch.memory.device import MOST_STEPS, DeviceMemory, Usage
from autobatch.memory.forecast import BETWEEN_OPERATORS, Event, Forecast, Move, Trace
from autobatch.patching import changed_setting
from autobatch.torch_internals import EagerOperatorMode


class CudaMemory(DeviceMemory):
    """The memory of one GPU."""

    def __init__(self, device: torch.device) -> None:
        cuda_internals.check_names()
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._is_loading = False
        self._allocations_at_last_load = 0
        self._owner: str | None = None
        self._start_bytes: int | None = None

    def _stats(self) -> dict[str, Any]:
        return torch.cuda.memory_stats_as_nested_dict(self.device)

    def _tensor_bytes(self, which: str) -> int:
        stats = self._stats()
        # The cudaMallocAsync back end leaves the requested figures at zero.
        return int(stats["requested_bytes"]["all"][which] or stats["allocated_bytes"]["all"][which]) if stats else 0

    def _allocations(self) -> int:
        return int(self._stats()["allocation"]["all"]["allocated"])

    def _fraction(self) -> float:
        return min(torch.cuda.get_per_process_memory_fraction(self.device), 1.0)  # cudaMallocAsync's starts out huge

    @property
    def spills(self) -> bool:
        return sys.platform == "win32" or "microsoft" in platform.release().lower()

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1]

    def limit_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(self._fraction() * total)
        return min(free + torch.cuda.memory_reserved(self.device), allowed)

    def in_use_bytes(self) -> int:
        return self._tensor_bytes("current")

    def other_processes_bytes(self) -> int:
        """All that torch's allocator does not hold here, which includes this process's own CUDA context."""
        free, total = torch.cuda.mem_get_info(self.device)
        return max(0, total - free - torch.cuda.memory_reserved(self.device))

    @contextmanager
    def capped(self, budget_bytes: int | None) -> Iterator[None]:
        if budget_bytes is None:
            yield
            return
        share = budget_bytes / torch.cuda.get_device_properties(self.device).total_memory

        def cap() -> Callable[[], object]:
            fraction = self._fraction()
            torch.cuda.set_per_process_memory_fraction(min(fraction, share), self.device)
            return lambda: torch.cuda.set_per_process_memory_fraction(fraction, self.device)

        with changed_setting(("memory fraction", self.device), cap):
            # The cap is tested only when the pool grows.
            if self._stats()["reserved_bytes"]["all"]["current"] > budget_bytes:
                self.empty_cache()
            yield

    @contextmanager
    def measure(self, *, trace: bool = False) -> Iterator[Usage]:
        usage = Usage()
        if self._start_bytes is None:
            self._start_bytes = self.in_use_bytes()
        torch.cuda.reset_peak_memory_stats(self.device)
        try:
            with self._tracing(usage) if trace and torch.cuda.get_allocator_backend() == "native" else nullcontext():
                yield usage
            self.synchronize()
        finally:
            usage.peak_bytes = torch.cuda.max_memory_reserved(self.device)
            usage.tensor_peak_bytes = self._tensor_bytes("peak")

    @contextmanager
    def _tracing(self, usage: Usage) -> Iterator[None]:
        """Read the requests from the allocator's history, and count them around each operator to know its own."""
        trace = Trace(self.in_use_bytes())
        spans: list[tuple[int, int]] = []

        def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            begin = self._allocations() - first
            result = operator(*args, **kwargs)
            if (end := self._allocations() - first) > begin and not self._is_loading:
                if self._owner is not None:
                    trace.owners[len(trace.operators)] = self._owner
                trace.operators.append(operator.__name__)
                spans.append((begin, end))
            return result

        with cuda_internals.allocator_history(self.device) as history:
            first = self._allocations()
            with EagerOperatorMode(run):
                yield
            trace.events = _events(history(), spans)
        trace.earlier_allocations = max(0, self._allocations_at_last_load - first)
        if sum(event.nbytes > 0 for event in trace.events) == self._allocations() - first:
            usage.trace = trace  # otherwise the user's own recording keeps too little

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._is_loading, self._allocations_at_last_load = True, self._allocations()
        try:
            yield
        finally:
            self._is_loading = False

    @contextmanager
    def labelled(self, owner: str) -> Iterator[None]:
        outer, self._owner = self._owner, owner
        try:
            yield
        finally:
            self._owner = outer

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def identity(self) -> str:
        return f"{socket.gethostname()}/{torch.cuda.get_device_properties(self.device).uuid}"

    def may_defragment(self) -> bool:
        return torch.cuda.get_allocator_backend() == "native" and not cuda_internals.has_expandable_segments()

    def replay_allocations(self, forecast: Forecast, batch_size: int, budget_bytes: int) -> bool:
        addresses: dict[int, int] = {}
        with self.capped(budget_bytes), torch.cuda.device(self.device):
            try:
                _replay(forecast.moves, batch_size, addresses)
                for _ in range(MOST_STEPS - 2):
                    before = self.device_allocations()
                    _replay(forecast.last_step, batch_size, addresses)
                    if self.device_allocations() == before:
                        break
            except torch.OutOfMemoryError:
                return False
            finally:
                for address in addresses.values():
                    torch.cuda.caching_allocator_delete(address)
                self.empty_cache()
        return True

    def allocator_retries(self) -> int:
        return int(self._stats().get("num_alloc_retries", 0))

    def device_allocations(self) -> int:
        return int(self._stats().get("num_device_alloc", 0))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def rewind(self) -> None:
        # cuBLAS keeps the workspaces that a trial made. A captured graph may point into one, and then they must stay.
        is_native = torch.cuda.get_allocator_backend() == "native"
        if is_native and self._start_bytes is not None and self.in_use_bytes() > self._start_bytes:
            pools = {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}
            if pools <= {(0, 0)}:
                cuda_internals.free_cublas_workspaces()
        self.empty_cache()


def _replay(moves: Sequence[Move], batch_size: int, addresses: dict[int, int]) -> None:
    """Allocate and free as the moves say. A block that outlived the last replay is freed when it is taken again."""
    for block, curve, stream, _ in moves:
        if (address := addresses.pop(block, None)) is not None:
            torch.cuda.caching_allocator_delete(address)
        if curve is not None:
            nbytes = max(1, round(curve.at(batch_size)))
            addresses[block] = cuda_internals.allocate(nbytes, stream)


def _events(history: list[dict[str, Any]], spans: list[tuple[int, int]]) -> list[Event]:
    """The history as events. `spans[i]` is the range of allocations, by count, that operator `i` made."""
    begins = [begin for begin, _ in spans]
    events, allocated = [], 0
    for entry in history:
        if entry["action"] not in ("alloc", "free_requested"):
            continue
        is_allocation = entry["action"] == "alloc"
        allocated += is_allocation
        operator = bisect_right(begins, allocated - 1) - 1
        if operator < 0 or allocated > spans[operator][1]:
            operator = BETWEEN_OPERATORS
        events.append(Event(operator, entry["addr"], entry["size"] * (1 if is_allocation else -1), entry["stream"]))
    return events
