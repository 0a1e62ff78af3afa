"""Aborting an attempt on every rank when one fails, without leaving any of them waiting in a collective.

Each rank logs the collectives of an attempt in its own memory. The first rank to fail sets a flag in every other, which
makes their next collective raise, and then reads their logs. gloo's own thread serves both, so it works on a rank whose
interpreter is stuck in a device wait. Ranks that are behind then issue placeholders for what others have issued.
"""

from __future__ import annotations

import json
import threading
import time
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from autobatch.distributed.collectives import Collective, key_of
from autobatch.distributed.placeholders import Description, Missing, describe
from autobatch.distributed.side_group import SideGroup
from autobatch.distributed.substitutes import is_gloo_all_gather, run_as_all_to_all

# The log wraps around. This holds more collectives than a device's queue lets a rank run ahead by.
_LOG_BYTES = 2**19
_FLAG, _LOG = 1, 2  # tags


class StoppedByPeer(Exception):
    """Ends an attempt that failed on another rank. It never reaches the user."""


class CollectiveLog:
    """This rank's latest collectives, where any other rank can read them."""

    def __init__(self, store: Any, group: SideGroup) -> None:
        self._store, self._group, self._lock = store, group, threading.Lock()
        self._text, self._flag = memoryview(bytearray(_LOG_BYTES)), array("q", [0])
        self._attempt = self._offset = 0
        self._logged: Counter[str] = Counter()
        self.issued: Counter[str] = Counter()  # apart from the log, because issuing may itself run out of memory
        self._has_collected = False
        # gloo moves a buffer only once the other side asks for it, so these wait until an abort.
        self._flag_receipt = group.receive(self._flag, None, _FLAG)
        self._offers = {rank: group.send(self._text, rank, _LOG) for rank in group.others}

    @property
    def is_aborted(self) -> bool:
        return bool(self._flag[0]) or self._has_collected

    def clear(self) -> None:
        """Begin an attempt. No rank may request an abort until all have called this."""
        if self._flag[0]:
            reader, self._flag[0] = self._flag[0] - 1, 0
            self._flag_receipt = self._group.receive(self._flag, None, _FLAG)
            self._offers[reader] = self._group.send(self._text, reader, _LOG)
        self._attempt, self._offset, self._has_collected = self._attempt + 1, 0, False
        self._logged.clear()
        self.issued.clear()

    def issue(self, call: Collective) -> Any:
        """Log and issue a collective, unless the attempt has failed somewhere."""
        if is_gloo_all_gather(call):
            return run_as_all_to_all(call)
        key = key_of(call.group)
        with self._lock:
            # Before and after: whatever is issued must be in the log by the time that the flag is set.
            if not self.is_aborted:
                self._write([key, self._logged[key], self._logged.total(), call.group.rank(), describe(call)])
                self._logged[key] += 1
            if self.is_aborted:
                raise StoppedByPeer
        result = call.issue()
        self.issued[key] += 1
        return result

    def _write(self, entry: list[Any]) -> None:
        text = json.dumps(entry, separators=(",", ":")).encode()
        if len(text) > _LOG_BYTES // 2:
            text = json.dumps([*entry[:-1], None]).encode()
        line = b"\n%08x%b\n" % (zlib.crc32(text, self._attempt), text)
        start = self._offset if self._offset + len(line) <= _LOG_BYTES else 0
        self._offset = start + len(line)
        self._text[start : self._offset] = line

    def _entries_in(self, text: bytes) -> Iterator[list[Any]]:
        """The checksum leaves out the lines of earlier attempts, and any that is half written."""
        for line in text.split(b"\n"):
            if line.startswith(b"[", 8) and line[:8] == b"%08x" % zlib.crc32(line[8:], self._attempt):
                yield json.loads(line[8:])

    def request_abort(self) -> None:
        """Stop every rank and publish what they have issued, unless another rank does. Raises if one is lost."""
        if self._store.add(f"{self._attempt}/requests", 1) > 1:
            return
        with self._lock:
            self._has_collected = True
        flag = array("q", [self._group.rank + 1])
        for work in [self._group.send(flag, rank, _FLAG) for rank in self._group.others]:
            work.wait()
        logs: dict[str, dict[int, Any]] = defaultdict(dict)
        text = bytearray(self._text)
        for rank in [None, *self._group.others]:
            if rank is not None:
                self._group.receive(text, rank, _LOG).wait()
            for key, index, position, group_rank, description in self._entries_in(bytes(text)):
                logs[key].setdefault(index, (position, {}))[1][group_rank] = description
        for key, log in logs.items():
            entries = [(index, position, _distinct(by_rank)) for index, (position, by_rank) in log.items()]
            self._store.set(f"{self._attempt}/log/{key}", json.dumps(entries))
        self._store.set(f"{self._attempt}/lengths", json.dumps({key: max(log) + 1 for key, log in logs.items()}))

    def missing(self, groups: dict[Any, str], is_lost: Callable[[], bool]) -> list[Missing]:
        """The collectives of these groups that only other ranks have issued, once the logs are published."""
        pause = 0.0005
        while not self._store.check([f"{self._attempt}/lengths"]):  # `wait` would log its timeout as an error
            if is_lost():
                return []
            time.sleep(pause := min(2 * pause, 0.5))
        lengths, missing = json.loads(self._store.get(f"{self._attempt}/lengths")), []
        for group, key in groups.items():
            if wanted := range(self.issued[key], lengths.get(key, 0)):
                entries = {index: rest for index, *rest in json.loads(self._store.get(f"{self._attempt}/log/{key}"))}
                with suppress(KeyError):
                    own = [Missing(entries[index][0], group, dict(entries[index][1])) for index in wanted]
                    if all(all(each.descriptions.values()) for each in own):
                        missing += own
                        continue
                raise RuntimeError(f"another rank is {len(wanted)} collectives ahead, more than its log holds")
        return missing


def _distinct(by_rank: dict[int, Description]) -> list[tuple[int, Description]]:
    """One rank's description serves all, unless the ranks exchange parts of different sizes."""
    items = list(by_rank.items())
    return items if any(each and each["is_uneven"] for each in by_rank.values()) else items[:1]
