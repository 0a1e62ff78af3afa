"""The gloo group on which ranks agree about a few integers, and notice that one of them has gone."""

from __future__ import annotations

import os
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import product
from typing import Any

import torch
import torch.distributed as dist

from autobatch.memory.storages import tensor_over

_MOST_VALUES = 16
_NEVER_SENT = 100  # a tag, as are the numbers above it
_FOREVER = timedelta(days=20)


class SideGroup:
    """A gloo group of all ranks, apart from the user's. It needs no device memory or sync, and is not intercepted.

    Its buffers lie outside torch's allocator, because the ranks must be able to agree when memory has run out.
    """

    def __init__(self, store: Any, rank: int, world_size: int, timeout: timedelta) -> None:
        self._backend: Any = dist.ProcessGroupGloo(store, rank, world_size, timeout)
        self.rank, self.others = rank, [(rank + step) % world_size for step in range(1, world_size)]
        self.is_broken = False
        # Or gloo's thread would free them, which in torch 2.9 corrupts the heap if the live tensors are being counted.
        self._recent: deque[torch.Tensor] = deque(maxlen=8)
        self._interfaces = len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        # gloo's threads take the GIL to let go of a tensor, which aborts the process once Python is exiting.
        # Deleting the backend waits for them, and this does so while `atexit` runs, at the latest.
        weakref.finalize(self, vars(self).pop, "_backend")

    def all_reduce_max(self, values: Sequence[int]) -> Callable[[], list[int]]:
        """Start the all-reduce. Returns a function that waits for the largest of each value."""
        numbers = array("q", [*values, *[0] * (_MOST_VALUES - len(values))])
        self._recent.append(tensor := torch.frombuffer(numbers, dtype=torch.int64))
        work = self._backend.allreduce(tensor, dist.ReduceOp.MAX)

        def result() -> list[int]:
            work.wait()
            return numbers[: len(values)].tolist()

        return result

    def send(self, buffer: Any, rank: int, tag: int) -> Any:
        return self._backend.send([tensor_over(buffer)], rank, tag)

    def receive(self, buffer: Any, rank: int | None, tag: int) -> Any:
        """From any rank, if none is given."""
        tensors = [tensor_over(buffer)]
        return self._backend.recv_anysource(tensors, tag) if rank is None else self._backend.recv(tensors, rank, tag)

    def watch(self, on_broken: Callable[[], None]) -> threading.Thread:
        """Start a thread that calls `on_broken` when the connection to the next rank closes, or at `abort`."""

        def wait() -> None:
            with suppress(RuntimeError):
                self.receive(bytearray(1), self.others[0], _NEVER_SENT).wait(_FOREVER)
            self.is_broken = True
            on_broken()

        thread = threading.Thread(target=wait, name="autobatch-abort", daemon=True)
        thread.start()
        return thread

    def disconnected_ranks(self) -> list[int]:
        ranks = []
        for other in self.others:
            try:
                self.receive(bytearray(1), other, _NEVER_SENT)
            except RuntimeError:
                ranks.append(other)
        return sorted(ranks)

    def abort(self) -> None:
        """Make this rank's pending and later operations raise. Any thread may call it."""
        # gloo's own abort() does nothing, but a receive that times out closes all connections of its network interface.
        for interface, other in product(range(self._interfaces), self.others):
            with suppress(RuntimeError):  # consecutive tags go to consecutive interfaces
                self.receive(bytearray(1), other, _NEVER_SENT + interface).wait(timedelta(milliseconds=1))
