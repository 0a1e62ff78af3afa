"""Agreeing on a few integers, over connections of autobatch's own."""

from __future__ import annotations

import json
import secrets
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from autobatch.parallel.addresses import listen, store_host

_MOST_VALUES = 4
_VOTE = struct.Struct(f"!{_MOST_VALUES}q")
_TOKEN_BYTES = 16
_GREETING_SECONDS = 10


class Ballot:
    """Needs no tensor, so it works when memory has run out, and the fence does not see it. Raises `OSError`.

    In round k, each rank tells the one 2**k above it. A gloo group would connect every pair of ranks, and its
    helper thread takes milliseconds to get a turn on a busy host.
    """

    def __init__(self, store: Any, rank: int, world_size: int, timeout: timedelta) -> None:
        self._outgoing: list[socket.socket] = []
        self._incoming: dict[int, socket.socket] = {}
        self._seconds = timeout.total_seconds()
        rounds, token = (world_size - 1).bit_length(), secrets.token_bytes(_TOKEN_BYTES)
        listener, host = listen(store_host(store))
        try:
            store.set(str(rank), json.dumps([host, listener.getsockname()[1], token.hex()]))
            for index in range(rounds):
                self._connect(store, str((rank + 2**index) % world_size), index, timeout)
            listener.settimeout(self._seconds)
            while len(self._incoming) < rounds:
                self._admit(listener.accept()[0], token)
        except BaseException:
            self.close()
            raise
        finally:
            listener.close()

    def _connect(self, store: Any, key: str, index: int, timeout: timedelta) -> None:
        store.wait([key], timeout)
        host, port, token = json.loads(store.get(key))
        self._outgoing.append(connection := socket.create_connection((host or store_host(store), port), self._seconds))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(bytes.fromhex(token) + bytes([index]))

    def _admit(self, connection: socket.socket, token: bytes) -> None:
        """Only a rank of this job has read the token."""
        connection.settimeout(min(_GREETING_SECONDS, self._seconds))
        with suppress(OSError):
            greeting = _receive(connection, _TOKEN_BYTES + 1)
            if secrets.compare_digest(greeting[:-1], token):
                connection.settimeout(self._seconds)
                self._incoming[greeting[-1]] = connection
                return
        connection.close()

    def largest(self, values: Sequence[int]) -> list[int]:
        """The maximum of each value over the ranks, in log2(ranks) exchanges."""
        known = [*values, *[0] * (_MOST_VALUES - len(values))]
        for index, connection in enumerate(self._outgoing):
            connection.sendall(_VOTE.pack(*known))
            known = list(map(max, known, _VOTE.unpack(_receive(self._incoming[index], _VOTE.size))))
        return known[: len(values)]

    def close(self) -> None:
        """Any rank that waits for this one's vote gets an error at once."""
        for connection in (*self._outgoing, *self._incoming.values()):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # a loader's forked workers hold copies
            connection.close()


def _receive(connection: socket.socket, nbytes: int) -> bytes:
    received = b""
    while len(received) < nbytes:
        if not (part := connection.recv(nbytes - len(received))):
            raise ConnectionResetError("another rank closed its connection")
        received += part
    return received
