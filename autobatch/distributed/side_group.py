"""The gloo group on which ranks agree about a few integers."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_MOST_VALUES = 16


class SideGroup:
    """A gloo group of all ranks, apart from the user's. It needs no device memory or sync, and is not intercepted."""

    def __init__(self, store: Any, rank: int, world_size: int, timeout: timedelta) -> None:
        self._backend: Any = dist.ProcessGroupGloo(store, rank, world_size, timeout)
        self._others = [other for other in range(world_size) if other != rank]

    def all_reduce_max(self, values: Sequence[int]) -> Callable[[], list[int]]:
        """Start the all-reduce. Returns a function that waits for the largest of each value."""
        # Outside torch's allocator, because the ranks must be able to agree when memory has run out.
        numbers = array("q", [*values, *[0] * (_MOST_VALUES - len(values))])
        work = self._backend.allreduce(torch.frombuffer(numbers, dtype=torch.int64), dist.ReduceOp.MAX)

        def result() -> list[int]:
            work.wait()
            return numbers[: len(values)].tolist()

        return result

    def abort(self) -> None:
        """Make this rank's pending and later all-reduces raise. Any thread may call it."""
        # gloo's own abort() does nothing, but it closes all its connections when a receive times out.
        nothing = torch.frombuffer(bytearray(1), dtype=torch.uint8)
        for other in self._others:
            with suppress(RuntimeError):
                self._backend.recv([nothing], other, 1).wait(timedelta(milliseconds=1))
