"""The gloo side group, with a thread for each rank."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from autobatch.distributed.side_group import SideGroup


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def groups(world_size):
    store = dist.HashStore()
    return on_each(lambda rank: SideGroup(store, rank, world_size, timedelta(seconds=30)), range(world_size))


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_every_rank_learns_the_largest_of_each_value(world_size):
    chance = random.Random(0)
    values = [[[chance.randrange(-(2**40), 2**40) for _ in range(3)] for _ in range(5)] for _ in range(world_size)]

    def reduce(member):
        group, own = member
        return [wait() for wait in [group.all_reduce_max(each) for each in own]]  # all under way at once

    expected = [list(map(max, *round_)) for round_ in zip(*values, strict=True)]
    assert on_each(reduce, list(zip(groups(world_size), values, strict=True))) == [expected] * world_size


@pytest.mark.parametrize(("interfaces", "earlier"), [("lo", 0), ("lo,lo", 0), ("lo,lo", 1), ("lo,lo,lo", 2)])
def test_an_abort_ends_this_ranks_wait_although_the_others_never_answer(monkeypatch, interfaces, earlier):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interfaces)
    first, *others = groups(3)
    for _ in range(earlier):  # gloo gives each all-reduce the next interface
        on_each(lambda group: group.all_reduce_max([1])(), [first, *others])
    wait = first.all_reduce_max([1])
    first.abort()
    with pytest.raises(RuntimeError, match="pair closure"):
        wait()

    def reduce(other):
        with pytest.raises(RuntimeError, match="onnection"):
            other.all_reduce_max([1])()
        other.abort()

    on_each(reduce, others)


def test_a_rank_that_never_joins_is_not_waited_for_past_the_timeout():
    with pytest.raises(RuntimeError, match=r"(?i)timeout"):
        SideGroup(dist.HashStore(), 0, 2, timedelta(milliseconds=100))
