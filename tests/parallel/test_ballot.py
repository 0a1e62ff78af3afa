"""The votes, with a thread for each rank."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from autobatch.parallel import addresses
from autobatch.parallel.ballot import Ballot

PATIENCE = timedelta(seconds=20)


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def ballots(world_size):
    store = dist.HashStore()
    return on_each(lambda rank: Ballot(store, rank, world_size, PATIENCE), range(world_size))


@pytest.mark.parametrize("world_size", [2, 3, 4, 7, 33])
def test_every_rank_learns_the_largest_of_each_vote(world_size):
    chance = random.Random(0)
    votes = [[[chance.randrange(-(2**40), 2**40) for _ in range(3)] for _ in range(5)] for _ in range(world_size)]

    def cast(voter):
        ballot, own = voter
        results = [ballot.largest(values) for values in own]
        ballot.close()  # while others may still be reading
        return results

    expected = [list(map(max, *round_)) for round_ in zip(*votes, strict=True)]
    assert on_each(cast, list(zip(ballots(world_size), votes, strict=True))) == [expected] * world_size


def test_a_rank_that_leaves_ends_every_other_ranks_vote():
    leaver, *others = ballots(6)
    leaver.close()

    def cast(ballot):
        try:
            return ballot.largest([1])
        except OSError as error:
            return isinstance(error, ConnectionError)
        finally:
            ballot.close()

    assert on_each(cast, others) == [True] * 5


def test_a_rank_that_never_joins_is_not_waited_for_past_the_timeout():
    with pytest.raises(RuntimeError, match=r"(?i)timeout"):
        Ballot(dist.HashStore(), 0, 2, timedelta(milliseconds=100))


def test_a_connection_that_is_not_a_ranks_is_turned_away():
    store = dist.HashStore()

    def join(rank):
        if rank:
            with socket.create_connection(json.loads(store.get("0"))[:2]) as stranger:
                stranger.sendall(bytes(17))
        ballot = Ballot(store, rank, 2, PATIENCE)
        result = ballot.largest([rank])
        ballot.close()
        return result

    assert on_each(join, range(2)) == [[1], [1]]


def test_the_address_is_the_named_interfaces_or_the_one_towards_the_store(monkeypatch):
    store = dist.PrefixStore("a", dist.PrefixStore("b", dist.TCPStore("localhost", 0, 1, is_master=True)))
    assert addresses.store_host(store) == "localhost"
    listener, address = addresses.listen("localhost")
    with listener:
        assert listener.getsockname()[0] == address == "127.0.0.1"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0,lo")
    with pytest.raises(OSError, match="GLOO_SOCKET_IFNAME names 'absent0'"):
        addresses.listen("localhost")


@pytest.mark.parametrize(
    ("route", "bound", "given"), [("192.0.2.7", "192.0.2.7", "192.0.2.7"), ("127.0.0.1", "", None)]
)
def test_other_hosts_are_never_given_a_loopback_address(route, bound, given):
    with (
        mock.patch.object(addresses, "_address_towards", return_value=(socket.AF_INET, route)),
        mock.patch("socket.create_server") as create_server,
    ):
        assert addresses.listen("node-0")[1] == given
    assert create_server.call_args.args[0] == (bound, 0)
