"""Keeping the ranks in step: they attempt together, and succeed, retry or fail together."""

from __future__ import annotations

import atexit
import enum
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch.distributed as dist

from autobatch.distributed import collectives
from autobatch.distributed.abort import CollectiveLog, StoppedByPeer
from autobatch.distributed.model import WrappedModel
from autobatch.distributed.side_group import SideGroup
from autobatch.distributed.substitutes import run_locally
from autobatch.errors import RankFailedError

logger = logging.getLogger("autobatch")
# How long a live rank's watcher may take to answer, once a lost connection suggests that some rank is dead.
_ANSWER_TIMEOUT = timedelta(seconds=10)


class Coordinator:
    """How ranks agree on an attempt. This base class is for a single process, which has nobody to agree with.

    Work runs inside `attempt`. After an error there, call `abort` to try again, or `abandon` to give up.
    """

    rank, world_size = 0, 1

    def all_reduce_max(self, *values: int) -> list[int]:
        return list(values)

    def count_sharing(self, identity: str | None) -> int:
        """How many ranks give this same identity, unless it is None."""
        return 1

    def begin(self, *values: int) -> Callable[[], list[int]]:
        """Begin an attempt early, to agree on how to run it. Returns a function that waits for the largest values."""
        return lambda: list(values)

    def cancel(self) -> None:
        """Take `begin` back, on every rank, once its result has come."""

    def attempt(self, is_recoverable: Callable[[BaseException], bool]) -> AbstractContextManager[None]:
        """A block that ends normally only if it does so on every rank."""
        return nullcontext()

    def check(self, *values: int) -> list[int]:
        """`all_reduce_max` inside an attempt. It raises `StoppedByPeer` unless every rank has come this far."""
        return list(values)

    def abort(self, model: WrappedModel, make_room: Callable[[], None]) -> None:
        """Stop the attempt on every rank, and return once none of its collectives is under way."""

    def abandon(self, error: BaseException, model: WrappedModel) -> None:
        """Make the other ranks raise too. May raise a `RankFailedError` that explains `error` better."""

    def local_collectives(self) -> AbstractContextManager[None]:
        """Answer collectives on this rank alone, so that it can run steps of its own."""
        return nullcontext()


ALONE = Coordinator()


class _Status(enum.IntEnum):
    """How an attempt went on one rank. The worst of all ranks counts."""

    PASSED = 0
    RETRY = 1
    FATAL = 2


class GroupCoordinator(Coordinator):
    """The coordinator for the default process group. Making it, and all but `local_collectives`, is collective."""

    _generations = count()
    current: GroupCoordinator | None = None

    def __init__(self) -> None:
        collectives.check_names()
        self.rank, self.world_size, self.world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
        self._timeout = collectives.timeout_of(self.world)
        prefix = f"autobatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(self._generations)}"
        self._store = dist.PrefixStore(prefix, collectives.default_store())
        try:
            self._group = SideGroup(dist.PrefixStore("gloo", self._store), self.rank, self.world_size, self._timeout)
        except RuntimeError as error:
            raise RankFailedError(
                f"Rank {self.rank} could not join the others within {self._timeout}: {error}. Call autobatch on all "
                "ranks, in the same order. If the hosts have several networks, name one in GLOO_SOCKET_IFNAME."
            ) from error
        self._log = CollectiveLog(self._store, self.rank, self.world_size, self._group.abort)
        self._counts = count()
        self._wait_for_all_to_begin: Callable[[], list[int]] | None = None  # None between attempts
        self._status: _Status | None = None  # of the attempt, once the ranks have agreed that it failed
        atexit.register(self.close, stops_all_watchers=self.rank == 0)  # rank 0 may take the store with it

    def all_reduce_max(self, *values: int) -> list[int]:
        return self._result_of(self._group.all_reduce_max(values))

    def _result_of(self, wait: Callable[[], list[int]]) -> list[int]:
        try:
            return wait()
        except RuntimeError as error:
            raise self._lost_rank(str(error)) from None

    def count_sharing(self, identity: str | None) -> int:
        key = f"sharing/{next(self._counts)}/{identity}"
        self._store.add(key, 1)
        self.all_reduce_max()
        sharing = int(self._store.add(key, 0))
        self.all_reduce_max()  # or the rank that hosts the store might exit before the others have read it
        return 1 if identity is None else sharing

    def begin(self, *values: int) -> Callable[[], list[int]]:
        self._log.clear()
        self._wait_for_all_to_begin = wait = cache(self._group.all_reduce_max(values))
        self._status = None
        return lambda: self._result_of(wait)

    def cancel(self) -> None:
        self._wait_for_all_to_begin = None

    @contextmanager
    def attempt(self, is_recoverable: Callable[[BaseException], bool]) -> Iterator[None]:
        if self._wait_for_all_to_begin is None:
            self.begin()
        try:
            with collectives.intercepted(self._issue):
                yield
        except Exception as error:
            if not self._log.is_aborted or is_recoverable(error) or self._is_raised_elsewhere_too(error):
                raise
            # This rank may have computed with a placeholder's zeros. If the error is real, the retry raises it again.
            logger.warning("Ignoring %r, which was raised after another rank had failed.", error)
            raise StoppedByPeer from None
        self.check()
        self._wait_for_all_to_begin = None

    def _issue(self, call: collectives.Collective) -> Any:
        """The work up to the first collective overlaps with the wait for the other ranks."""
        try:
            if self._wait_for_all_to_begin is not None:
                self._wait_for_all_to_begin()
        except RuntimeError:  # a rank has left, which `abort` will report
            raise StoppedByPeer from None
        return self._log.issue(call)

    def check(self, *values: int) -> list[int]:
        status, *agreed = self.all_reduce_max(_Status.PASSED, *values)
        if status != _Status.PASSED:
            self._status = _Status(status)
            raise StoppedByPeer
        return agreed

    def abort(self, model: WrappedModel, make_room: Callable[[], None]) -> None:
        if self._end_attempt(_Status.RETRY, model, make_room) is _Status.FATAL:
            self._leave()
            raise RankFailedError(self._cause())

    def abandon(self, error: BaseException, model: WrappedModel) -> None:
        if GroupCoordinator.current is not self:
            return
        if is_lost_connection(error):
            raise self._lost_rank(str(error)) from error
        with suppress(Exception):  # this rank's own error is the one to show
            cause = f"Rank {self.rank} raised {type(error).__name__}: {str(error)[:2000]}"
            self._store.compare_set("cause", "", cause)
            if self._end_attempt(_Status.FATAL, model, lambda: None) is None:
                self._log.clear()
                self._log.request_abort(is_fatal=True)
        self._leave()

    def local_collectives(self) -> AbstractContextManager[None]:
        return collectives.intercepted(run_locally)

    def _end_attempt(self, status: _Status, model: WrappedModel, make_room: Callable[[], None]) -> _Status | None:
        """Returns the worst status of any rank, or None between attempts."""
        wait, self._wait_for_all_to_begin = self._wait_for_all_to_begin, None
        if wait is None:
            return None
        if self._status is None:
            self._result_of(wait)
            if self._log.request_abort() or self._log.missing_ranks(self._timeout):
                raise self._lost_rank("another rank stopped answering")
            make_room()
            self._log.catch_up(model.device, make_room)
            self._status = _Status(self.all_reduce_max(status)[0])
        for group in model.process_groups():
            if "gloo" in dist.get_backend(group):  # it may still be writing into gradients; a reset syncs a device
                collectives.wait_for_gloo(group)
        return self._status

    def _is_raised_elsewhere_too(self, error: Exception) -> bool:
        return is_lost_connection(error) or f"raised {type(error).__name__}:" in self._cause()

    def _cause(self) -> str:
        return str(self._store.get("cause").decode()) if self._store.check(["cause"]) else ""

    def _lost_rank(self, problem: str) -> RankFailedError:
        """A rank has gone. Find out which and why, tell the others, and leave too."""
        try:
            cause = self._cause()
            self._log.request_abort(is_fatal=True)
            if not cause:
                missing = ", ".join(map(str, self._log.missing_ranks(min(_ANSWER_TIMEOUT, self._timeout))))
                found = f"Rank {missing} died or stopped answering"
                found = found if missing else "A rank is alive but did not make the same call as the others"
                cause = self._store.compare_set("cause", "", f"{found}. Rank {self.rank} saw: {problem}").decode()
        except RuntimeError as error:
            cause = f"Rank 0, or the launcher that hosts the store, died or left: {error}"
        self._leave()
        return RankFailedError(cause)

    def _leave(self) -> None:
        self._group.abort()
        self.close()

    def close(self, *, stops_all_watchers: bool = False) -> None:
        if GroupCoordinator.current is self:
            GroupCoordinator.current = None
            atexit.unregister(self.close)
            self._log.stop_watchers(range(self.world_size) if stops_all_watchers else [self.rank])


def current_coordinator() -> Coordinator:
    """For all ranks of the default process group. Collective the first time, and after an error has ended a call."""
    # The fake backend plays one rank of many in a single process.
    if (
        not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
        or dist.get_backend() == "fake"
    ):
        return ALONE
    if GroupCoordinator.current is not None and GroupCoordinator.current.world is not dist.group.WORLD:
        GroupCoordinator.current.close()
    GroupCoordinator.current = GroupCoordinator.current or GroupCoordinator()
    return GroupCoordinator.current


def is_lost_connection(error: BaseException) -> bool:
    text = str(error)
    is_gloo = "gloo" in text and any(sign in text for sign in ("onnection", "Timed out", "Broken pipe", "Read error"))
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or (
        isinstance(error, RuntimeError) and is_gloo
    )
