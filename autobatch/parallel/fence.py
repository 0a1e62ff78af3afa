"""Stopping every rank when one fails, without leaving any of them waiting in a collective.

Each rank logs the collectives of an attempt, in memory. A failing rank raises the alarm through the store. Every
rank's watcher thread then closes its gate, so that its next collective raises, and publishes its log. Ranks that are
behind issue dummies for what the others have already issued. A healthy attempt never touches the store.
"""

from __future__ import annotations

import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from autobatch.parallel.collectives import Collective
from autobatch.parallel.dummies import Description, describe, issue_dummy

_FOREVER = timedelta(days=20)
_WAKE, _STOP = b"wake", b"stop"


class StoppedByPeer(Exception):
    """Ends an attempt that failed on another rank. It never reaches the user."""


class Fence:
    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size
        self._lock = threading.Lock()
        self._log: list[tuple[str, Description]] = []
        self._issued: Counter[str] = Counter()
        self._alarms = 0
        self.is_closed = False
        self._watcher = threading.Thread(target=self._watch, args=(store.clone(),), name="autobatch-fence", daemon=True)
        self._watcher.start()

    def open(self) -> None:
        """Begin an attempt. No rank may raise the alarm until all have called this."""
        with self._lock:
            self._alarms += self.is_closed
            self._log, self._issued, self.is_closed = [], Counter(), False

    def admit(self, call: Collective) -> Any:
        """Issue a collective of the attempt, unless the attempt has failed somewhere."""
        if call.name in ("allgather_", "_allgather_base_") and _is_gloo_on_host(call):
            return _gather_by_exchange(call)
        key, description = _key_of(call.group), describe(call)
        with self._lock:
            if self.is_closed:
                raise StoppedByPeer
            self._log.append((key, description))
        result = call.issue()
        self._issued[key] += 1  # apart from the log, because issuing may itself run out of memory
        return result

    def raise_alarm(self, reason: str = "") -> str:
        """Wake every watcher. Gives the reason of whichever rank was first."""
        mine = f"{self._rank}:{reason}"
        first = self._store.compare_set(f"{self._alarms}/alarm", "", mine).decode()
        if first == mine and self._store.add(f"{self._alarms}/woken", 1) == 1:
            keys = [f"{self._alarms}/wake/{rank}" for rank in range(self._world_size)]
            self._store.multi_set(keys, [_WAKE] * len(keys))
        return str(first).partition(":")[2]

    def silent_ranks(self, patience: timedelta) -> list[int]:
        """After the alarm, wait for every watcher to publish. Gives the ranks whose watcher did not."""
        deadline, pause = time.monotonic() + patience.total_seconds(), 0.0005
        while not self._store.check([f"{self._alarms}/ready"]):  # `wait` would log its timeout as an error
            if time.monotonic() > deadline:
                present = self._read(f"{self._alarms}/present")
                return sorted(set(range(self._world_size)) - set(present))
            time.sleep(pause := min(2 * pause, 0.5))
        return []

    def catch_up(self, device: torch.device, make_room: Callable[[], None]) -> None:
        """Match what other ranks have issued. Only once no rank is silent."""
        missing = []
        for group in dist.distributed_c10d._world.pg_names:
            key = _key_of(group)
            longest = max(self._read(f"{self._alarms}/lengths/{key}"), default=0)
            if longest > self._issued[key]:
                log = json.loads(self._store.get(f"{self._alarms}/log/{key}/{longest}"))
                missing += [(position, key, entry, group) for position, entry in log[self._issued[key] :]]
        for _, key, description, group in sorted(missing, key=lambda item: item[:2]):
            try:
                work = issue_dummy(description, group, device)
            except RuntimeError:  # memory is short, after all
                make_room()
                work = issue_dummy(description, group, device)
            self._issued[key] += 1
            with suppress(RuntimeError):  # its result is of no use, and the vote that follows shows a lost rank
                work.wait()
            del work

    def close(self) -> None:
        """End the watcher. Left blocked in the store, it could abort the interpreter as that shuts down."""
        with suppress(RuntimeError):
            keys = [f"{alarm}/wake/{self._rank}" for alarm in (self._alarms, self._alarms + 1)]
            self._store.multi_set(keys, [_STOP, _STOP])
        self._watcher.join(timeout=2)

    def _read(self, key: str) -> list[int]:
        return [int(number) for number in self._store.get(key).split()] if self._store.check([key]) else []

    def _watch(self, store: Any) -> None:
        store.set_timeout(_FOREVER)
        alarm = 0
        while True:
            key = f"{alarm}/wake/{self._rank}"
            try:
                if store.get(key) == _STOP:
                    return
                store.delete_key(key)
                self._publish(store, alarm)
                alarm += 1
            except RuntimeError as error:
                if "timeout" not in str(error).lower():  # the store is gone, as the main thread will find too
                    return

    def _publish(self, store: Any, alarm: int) -> None:
        by_group = defaultdict(list)
        with self._lock:
            self.is_closed = True
            for position, (key, description) in enumerate(self._log):
                by_group[key].append((position, description))
        for key, log in by_group.items():
            # Logs of one length are alike, so each is stored once, and traffic stays linear in the number of ranks.
            if store.add(f"{alarm}/claim/{key}/{len(log)}", 1) == 1:
                store.set(f"{alarm}/log/{key}/{len(log)}", json.dumps(log))
                store.append(f"{alarm}/lengths/{key}", f"{len(log)} ")
        store.append(f"{alarm}/present", f"{self._rank} ")
        if store.add(f"{alarm}/published", 1) == self._world_size:
            store.set(f"{alarm}/ready", "")


def _key_of(group: Any) -> str:
    """Disjoint groups may share a name."""
    return f"{group.group_name}@{next(iter(dist.distributed_c10d._world.pg_group_ranks[group]))}"


def _is_gloo_on_host(call: Collective) -> bool:
    source = call.tensors[1] if call.name == "_allgather_base_" else call.tensors[1][0]
    return bool(source.is_cpu) and "gloo" in dist.get_backend(call.group)


def _gather_by_exchange(call: Collective) -> Any:
    """An all-gather as an all-to-all, which moves the same bytes.

    gloo's own all-gather allocates on its worker thread, after the collective has its place in the sequence. If that
    fails, the other ranks wait for ever and no dummy can reach them.
    """
    outputs, source = call.tensors if call.name == "_allgather_base_" else (call.tensors[0][0], call.tensors[1][0])
    copies = torch.cat([source.data.reshape(-1).view(torch.uint8)] * call.group.size())
    if (whole := outputs if isinstance(outputs, torch.Tensor) else _joined_in_place(outputs)) is not None:
        return call.result(call.group.alltoall_base(whole.data.view(-1).view(torch.uint8), copies, [], []))
    gathered = torch.empty_like(copies)
    call.group.alltoall_base(gathered, copies, [], []).wait()
    for output, part in zip(outputs, gathered.view(source.dtype).view(len(outputs), source.numel()), strict=True):
        output.data.copy_(part.view(output.shape))
    return call.result()


def _joined_in_place(parts: list[torch.Tensor]) -> torch.Tensor | None:
    """The tensor of which these are consecutive chunks, as FSDP1's are."""
    first = parts[0]
    for index, part in enumerate(parts):
        is_next = part.data_ptr() == first.data_ptr() + index * first.nbytes and part.is_contiguous()
        if not is_next or part.untyped_storage() is not first.untyped_storage():
            return None
    return first.data.as_strided((len(parts) * first.numel(),), (1,))
