"""One real abort, with every rank played in this process and the store's traffic counted."""

from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from autobatch.distributed.abort import CollectiveLog
from autobatch.distributed.collectives import group_keys, intercepted


def _length(value):
    return sum(map(_length, value)) if isinstance(value, list) else len(value) if isinstance(value, str | bytes) else 8


class CountingStore:
    def __init__(self, store, requests):
        self._store, self._requests = store, requests

    def __getattr__(self, name):
        def request(*arguments):
            reply = getattr(self._store, name)(*arguments)
            self._requests.append(_length([*arguments, reply]))
            return reply

        return request


class PlayedGroup:
    """Copies a buffer once both sides have named it, as gloo does."""

    done = mock.Mock(wait=lambda: None)

    def __init__(self, rank, world_size, posted):
        self.rank, self.others, self._posted = rank, [each for each in range(world_size) if each != rank], posted

    def send(self, buffer, rank, tag):
        if (target := self._posted.get((None, rank, tag))) is None:
            self._posted[self.rank, tag] = buffer
        else:
            target[:] = buffer
        return self.done

    def receive(self, buffer, rank, tag):
        if rank is None:
            self._posted[None, self.rank, tag] = buffer
        else:
            buffer[:] = self._posted[rank, tag]
        return self.done


def recovery_traffic(world_size, collectives):
    """Rank 0 fails a few collectives behind the rest, which are spread over the last three."""
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    requests, posted = [], {}
    store = CountingStore(dist.HashStore(), requests)
    try:
        logs = [CollectiveLog(store, PlayedGroup(rank, world_size, posted)) for rank in range(world_size)]
        for rank, log in enumerate(logs):
            with intercepted(log.issue):
                for _ in range(collectives - (rank % 3 if rank else 5)):
                    dist.all_reduce(torch.ones(4))
        for log in logs:
            log.request_abort()
            assert log.is_aborted
            assert log.issued.total() + len(log.missing(group_keys(), lambda: False)) == collectives
        return Counter(requests=len(requests), bytes=sum(requests))
    finally:
        dist.destroy_process_group()
