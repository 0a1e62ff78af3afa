"""The private torch names through which CUDA's caching allocator is traced and exercised."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autobatch.torch_internals import require


def check_names() -> None:
    require(torch.cuda.memory, "_snapshot _record_memory_history")
    require(torch._C, "_cuda_isHistoryEnabled _cuda_clearCublasWorkspaces _cuda_cudaCachingAllocator_raw_alloc")


@contextmanager
def allocator_history(device: torch.device) -> Iterator[Callable[[], list[dict[str, Any]]]]:
    """Record the allocator's history, unless the user does already. Yields a function that reads the new entries."""

    def entries() -> list[dict[str, Any]]:
        traces = torch.cuda.memory._snapshot()["device_traces"]
        return list(traces[device.index]) if device.index < len(traces) else []

    is_users = torch._C._cuda_isHistoryEnabled()
    try:
        if not is_users:
            torch.cuda.memory._record_memory_history("all", context=None)
        earlier = len(entries())
        yield lambda: entries()[earlier:]
    finally:
        if not is_users:
            torch.cuda.memory._record_memory_history(None)


def has_expandable_segments() -> bool:
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"])


def allocate(nbytes: int, stream: int) -> int:
    """The address of a new block for this stream, which the history knows only by its number."""
    return int(torch._C._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream))


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()
