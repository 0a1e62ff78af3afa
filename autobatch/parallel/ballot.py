"""Agreeing on a few integers, over connections of autobatch's own."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_MOST_VALUES = 4


class Ballot:
    """On the CPU, so it needs no device memory or sync. It is not a registered group, so the fence does not see it."""

    def __init__(self, store: Any, rank: int, world_size: int, timeout: timedelta) -> None:
        self._rank, self._world_size = rank, world_size
        self._backend: Any = dist.ProcessGroupGloo(store, rank, world_size, timeout)
        # Outside torch's allocator, and made once: voting must work when memory has run out.
        self._mine, self._theirs = ((ctypes.c_int64 * _MOST_VALUES)() for _ in range(2))
        self._send, self._receive = (torch.frombuffer(each, dtype=torch.int64) for each in (self._mine, self._theirs))

    def largest(self, values: Sequence[int]) -> list[int]:
        """The maximum of each value over the ranks, in log2(ranks) exchanges. gloo's all-reduce goes round a ring."""
        self._mine[: len(values)] = list(values)
        distance = 1
        while distance < self._world_size:
            receiving = self._backend.recv([self._receive], (self._rank - distance) % self._world_size, distance)
            self._backend.send([self._send], (self._rank + distance) % self._world_size, distance).wait()
            receiving.wait()
            self._mine[:] = list(map(max, self._mine, self._theirs))
            distance *= 2
        return list(self._mine[: len(values)])

    def close(self) -> None:
        """Drop the connections, so that any rank waiting for this one's vote gets an error at once."""
        self._backend = None
