"""Aborting an attempt on every rank when one fails, without leaving any of them waiting in a collective.

Each rank logs the collectives of an attempt, in memory. A failing rank requests an abort through the store. A watcher
thread on every rank then makes that rank's next collective raise, and publishes its log. Ranks that are behind issue
placeholders for what the others have already issued. A healthy attempt never touches the store.
"""

from __future__ import annotations

import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from autobatch.distributed.collectives import Collective, group_keys, key_of
from autobatch.distributed.placeholders import Description, describe, issue_placeholder
from autobatch.distributed.substitutes import is_gloo_all_gather, run_as_all_to_all

_FOREVER = timedelta(days=20)
# What a watcher can be told: to abort for a retry, to abort for good, or just to end.
_RETRY, _FATAL, _STOP = b"retry", b"fatal", b"stop"


class StoppedByPeer(Exception):
    """Ends an attempt that failed on another rank. It never reaches the user."""


class CollectiveLog:
    """This rank's collectives in the current attempt, and the watcher thread that publishes them at an abort."""

    def __init__(self, store: Any, rank: int, world_size: int, on_fatal: Callable[[], None]) -> None:
        self._store, self._rank, self._world_size, self._on_fatal = store, rank, world_size, on_fatal
        self._lock = threading.Lock()
        self._log: list[tuple[str, Description]] = []
        self._issued: Counter[str] = Counter()
        self._aborts = 0
        self.is_aborted = False
        self._watcher = threading.Thread(target=self._watch, args=(store.clone(),), name="autobatch-abort", daemon=True)
        self._watcher.start()

    def clear(self) -> None:
        """Begin an attempt. No rank may request a retry until all have called this."""
        with self._lock:
            self._aborts += self.is_aborted
            self._log, self._issued, self.is_aborted = [], Counter(), False

    def issue(self, call: Collective) -> Any:
        """Log and issue a collective, unless the attempt has failed somewhere."""
        if is_gloo_all_gather(call):
            return run_as_all_to_all(call)
        key, description = key_of(call.group), describe(call)
        with self._lock:
            if self.is_aborted:
                raise StoppedByPeer
            self._log.append((key, description))
        result = call.issue()
        self._issued[key] += 1  # apart from the log, because issuing may itself run out of memory
        return result

    def request_abort(self, *, is_fatal: bool = False) -> bool:
        """Wake every rank's watcher, unless another rank has. Returns whether the first request was fatal."""
        first = self._store.compare_set(f"{self._aborts}/kind", b"", _FATAL if is_fatal else _RETRY)
        if self._store.add(f"{self._aborts}/requests", 1) == 1:
            self._tell(range(self._world_size), self._aborts, first)
        return bool(first == _FATAL)

    def missing_ranks(self, timeout: timedelta) -> list[int]:
        """After an abort, wait for every watcher to publish. Returns the ranks whose watcher did not."""
        deadline, pause = time.monotonic() + timeout.total_seconds(), 0.0005
        while not self._store.check([f"{self._aborts}/ready"]):  # `wait` would log its timeout as an error
            if time.monotonic() > deadline:
                return sorted(set(range(self._world_size)) - set(self._read(f"{self._aborts}/present")))
            time.sleep(pause := min(2 * pause, 0.5))
        return []

    def catch_up(self, device: torch.device, make_room: Callable[[], None]) -> None:
        """Issue a placeholder for each collective that only other ranks have issued. All must have published."""
        missing = []
        for group, key in group_keys().items():
            longest = max(self._read(f"{self._aborts}/lengths/{key}"), default=0)
            if longest > self._issued[key]:
                log = json.loads(self._store.get(f"{self._aborts}/log/{key}/{longest}"))
                missing += [(position, key, entry, group) for position, entry in log[self._issued[key] :]]
        for _, key, description, group in sorted(missing, key=lambda item: item[:2]):
            try:
                work = issue_placeholder(description, group, device)
            except RuntimeError:  # memory is still short
                make_room()
                work = issue_placeholder(description, group, device)
            self._issued[key] += 1
            with suppress(RuntimeError):  # its result is of no use, and the all-reduce that follows shows a lost rank
                work.wait()
            del work

    def stop_watchers(self, ranks: Iterable[int]) -> None:
        """A watcher left waiting on the store could abort the interpreter at exit, or log that the store has gone."""
        with suppress(RuntimeError):
            for abort in (self._aborts, self._aborts + 1):
                self._tell(ranks, abort, _STOP)
        self._watcher.join(timeout=2)

    def _tell(self, ranks: Iterable[int], abort: int, message: bytes) -> None:
        keys = [f"{abort}/wake/{rank}" for rank in ranks]
        self._store.multi_set(keys, [message] * len(keys))

    def _read(self, key: str) -> list[int]:
        return [int(number) for number in self._store.get(key).split()] if self._store.check([key]) else []

    def _watch(self, store: Any) -> None:
        store.set_timeout(_FOREVER)
        abort = 0
        while True:
            key = f"{abort}/wake/{self._rank}"
            try:
                if (message := store.get(key)) == _STOP:
                    return
                if message == _FATAL:
                    self._on_fatal()
                store.delete_key(key)
                self._publish(store, abort)
                abort += 1
            except RuntimeError as error:
                if "timeout" not in str(error).lower():  # the store is gone, as the main thread will find too
                    return

    def _publish(self, store: Any, abort: int) -> None:
        by_group = defaultdict(list)
        with self._lock:
            self.is_aborted = True
            for position, (key, description) in enumerate(self._log):
                by_group[key].append((position, description))
        for key, log in by_group.items():
            # Logs of one length are alike, so each is stored once, and traffic stays linear in the number of ranks.
            if store.add(f"{abort}/claim/{key}/{len(log)}", 1) == 1:
                store.set(f"{abort}/log/{key}/{len(log)}", json.dumps(log))
                store.append(f"{abort}/lengths/{key}", f"{len(log)} ")
        store.append(f"{abort}/present", f"{self._rank} ")
        if store.add(f"{abort}/published", 1) == self._world_size:
            store.set(f"{abort}/ready", "")
