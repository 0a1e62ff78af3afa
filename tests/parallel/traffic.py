"""One recovery of the real fence, with every rank played in this process and the store's traffic counted."""

from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from autobatch.parallel.collectives import intercepted
from autobatch.parallel.fence import Fence


def _length(value):
    return sum(map(_length, value)) if isinstance(value, list) else len(value) if isinstance(value, str | bytes) else 8


class CountingStore:
    def __init__(self, store, requests):
        self._store, self._requests = store, requests

    def clone(self):
        return self

    def __getattr__(self, name):
        def request(*arguments):
            reply = getattr(self._store, name)(*arguments)
            self._requests.append(_length([*arguments, reply]))
            return reply

        return request


def recovery_traffic(world_size, collectives):
    """Rank 0 fails a few collectives behind the rest, which are spread over the last three."""
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    requests = []
    store = CountingStore(dist.HashStore(), requests)
    fences = [Fence(store, rank, world_size) for rank in range(world_size)]
    try:
        for rank, fence in enumerate(fences):
            with intercepted(fence.admit):
                for _ in range(collectives - (rank % 3 if rank else 5)):
                    dist.all_reduce(torch.ones(4))
        requests.clear()
        for fence in fences:
            fence.raise_alarm()
        for fence in fences:
            assert not fence.silent_ranks(timedelta(seconds=100))
            fence.catch_up(torch.device("cpu"), lambda: None)
        assert all(fence._issued.total() == collectives for fence in fences)
        return Counter(requests=len(requests), bytes=sum(requests))
    finally:
        for fence in fences:
            fence.close()
        dist.destroy_process_group()
