"""One real abort, with every rank played in this process and the store's traffic counted."""

from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from autobatch.distributed.abort import CollectiveLog
from autobatch.distributed.collectives import intercepted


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
    logs = [CollectiveLog(store, rank, world_size, lambda: None) for rank in range(world_size)]
    try:
        for rank, log in enumerate(logs):
            with intercepted(log.issue):
                for _ in range(collectives - (rank % 3 if rank else 5)):
                    dist.all_reduce(torch.ones(4))
        requests.clear()
        for log in logs:
            log.request_abort()
        for log in logs:
            assert not log.missing_ranks(timedelta(seconds=100))
            log.catch_up(torch.device("cpu"), lambda: None)
        assert all(log._issued.total() == collectives for log in logs)
        return Counter(requests=len(requests), bytes=sum(requests))
    finally:
        for rank, log in enumerate(logs):
            log.stop_watchers([rank])
        dist.destroy_process_group()
