"""Keeping the ranks in step: they attempt together, and succeed, retry or fail together."""

from __future__ import annotations

import atexit
import enum
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch.distributed as dist

from autobatch.distributed import collectives
from autobatch.distributed.abort import CollectiveLog, StoppedByPeer
from autobatch.distributed.model import WrappedModel
from autobatch.distributed.nccl import warm_up
from autobatch.distributed.placeholders import catch_up
from autobatch.distributed.side_group import SideGroup
from autobatch.distributed.substitutes import run_locally
from autobatch.errors import RankFailedError
from autobatch.memory import host

Result = TypeVar("Result")
Predicate = Callable[[BaseException], bool]
logger = logging.getLogger("autobatch")
_PATIENCE_SECONDS = 10.0  # after which a wait for the other ranks is warned of


class Coordinator:
    """How ranks agree on an attempt. This base class is for a single process, which has nobody to agree with.

    Work runs inside `attempt`. After an error there, call `abort` to try again, or `abandon` to give up.
    """

    rank, world_size = 0, 1
    may_have_used_zeros = False  # whether a placeholder can have caused this rank's error. `abort` finds that out.

    def all_reduce_max(self, *values: int) -> list[int]:
        return list(values)

    def count_sharing(self, identity: str | None) -> int:
        """How many ranks give this same identity, unless it is None."""
        return 1

    def warm_up(self, model: WrappedModel) -> None:
        """Have the model's process groups take the memory that they need, while there is some."""

    def begin(self, *values: int) -> Callable[[], list[int]]:
        """Begin an attempt early, to agree on how to run it. Returns a function that waits for the largest values."""
        return lambda: list(values)

    def cancel(self) -> None:
        """Take `begin` back, on every rank, once its result has come."""

    def attempt(self, is_recoverable: Predicate, is_device_lost: Predicate) -> AbstractContextManager[None]:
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
        return collectives.intercepted(run_locally) if has_other_ranks() else nullcontext()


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
        self._log, self._counts = CollectiveLog(self._store, self._group), count()
        self._losing = threading.Lock()
        self._warm_groups: set[Any] = set()
        self._is_agreeing = self._is_lost = False
        self._has_issued = False  # since the ranks last agreed
        self._wait_for_all_to_begin: Callable[[], list[int]] | None = None  # None between attempts
        self._status: _Status | None = None  # of the attempt, once the ranks have agreed that it failed
        self._watcher = self._group.watch(self._on_broken)
        atexit.register(self.close)

    def all_reduce_max(self, *values: int) -> list[int]:
        return self._result_of(self._group.all_reduce_max(values))

    def _result_of(self, communicate: Callable[[], Result]) -> Result:
        try:
            return communicate()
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
        self._result_of(self._log.clear)
        self._wait_for_all_to_begin = wait = cache(self._group.all_reduce_max(values))
        self._status, self.may_have_used_zeros = None, False
        return lambda: self._result_of(wait)

    def cancel(self) -> None:
        self._wait_for_all_to_begin = None

    def warm_up(self, model: WrappedModel) -> None:
        groups = [group for group in model.process_groups() if group not in self._warm_groups]
        self._warm_groups.update(groups)
        if model.device.type == "cuda":
            warm_up(groups, model, lambda has_room: not self.all_reduce_max(not has_room)[0])

    @contextmanager
    def attempt(self, is_recoverable: Predicate, is_device_lost: Predicate) -> Iterator[None]:
        if self._wait_for_all_to_begin is None:
            self.begin()
        try:
            with collectives.intercepted(self._issue):
                yield
        except Exception as error:
            if self._is_lost and not isinstance(error, RankFailedError):
                raise self._lost_rank(str(error) or "its connection closed") from error
            self.may_have_used_zeros = self._log.is_aborted
            if not self.may_have_used_zeros or is_recoverable(error) or self._is_raised_elsewhere_too(error):
                raise
            if is_device_lost(error):
                logger.error("This came after another rank had failed, so a placeholder's zeros may have caused it.")
                raise
            # This rank may have computed with a placeholder's zeros. If the error is real, the retry raises it again.
            logger.warning("Ignoring %r, which was raised after another rank had failed.", error)
            raise StoppedByPeer from None
        self.check()
        self._wait_for_all_to_begin = None

    def _issue(self, call: collectives.Collective) -> Any:
        """The work up to the first collective overlaps with the wait for the other ranks."""
        call.refuse_point_to_point()
        try:
            if self._wait_for_all_to_begin is not None:
                self._wait_for_all_to_begin()
        except RuntimeError:  # a rank has left, which `abort` will report
            raise StoppedByPeer from None
        self._has_issued = not self._is_lost
        if self._group.is_broken:
            raise StoppedByPeer
        return self._log.issue(call)

    def _agree_on(self, status: _Status, *values: int) -> list[int]:
        """Once all ranks have voted, every collective so far has been issued by all."""
        self._is_agreeing, issued = True, self._log.issued.total()
        try:
            least, *agreed = self._result_of(lambda: self._group.all_reduce_max([-issued, status, *values])())
            self._has_issued = False
            self.may_have_used_zeros &= issued > -least  # only a rank that was ahead of another meets a placeholder
            return agreed
        finally:
            self._is_agreeing = False

    def check(self, *values: int) -> list[int]:
        status, *agreed = self._agree_on(_Status.PASSED, *values)
        if status != _Status.PASSED:
            self._status = _Status(status)
            raise StoppedByPeer
        return agreed

    def abort(self, model: WrappedModel, make_room: Callable[[], None]) -> None:
        if self._end_attempt(_Status.RETRY, model, make_room) is _Status.FATAL:
            cause = self._cause()
            self.close()
            raise RankFailedError(cause)

    def abandon(self, error: BaseException, model: WrappedModel) -> None:
        if GroupCoordinator.current is not self:
            return
        if is_lost_connection(error):
            raise self._lost_rank(str(error)) from error
        with suppress(Exception):  # this rank's own error is the one to show
            cause = f"Rank {self.rank} raised {type(error).__name__}: {str(error)[:2000]}"
            self._store.compare_set("cause", "", cause)
            self._end_attempt(_Status.FATAL, model, lambda: None)
        self.close()

    def _end_attempt(self, status: _Status, model: WrappedModel, make_room: Callable[[], None]) -> _Status | None:
        """Returns the worst status of any rank, or None between attempts."""
        wait, self._wait_for_all_to_begin = self._wait_for_all_to_begin, None
        if wait is None:
            return None
        if self._status is None:
            self._result_of(wait)
            self._has_issued = not self._is_lost  # the others may have, and placeholders will be
            self._result_of(self._log.request_abort)
            deadline = time.monotonic() + self._timeout.total_seconds()

            def is_lost() -> bool:
                return self._group.is_broken or time.monotonic() > deadline

            if missing := self._result_of(lambda: self._log.missing(collectives.group_keys(), is_lost)):
                make_room()
                catch_up(missing, model.device, make_room, is_lost)
            if is_lost():
                raise self._lost_rank("another rank stopped answering")
            self._status = _Status(self._agree_on(status)[0])
        for group in model.process_groups():
            # gloo may still be writing into gradients. For NCCL, the reset waits for the device.
            if "gloo" in (collectives.backend_for(group, "cpu"), collectives.backend_for(group, model.device.type)):
                collectives.wait_for_gloo(group)
        return self._status

    def _is_raised_elsewhere_too(self, error: Exception) -> bool:
        return is_lost_connection(error) or f"raised {type(error).__name__}:" in self._cause()

    def _cause(self) -> str:
        return str(self._store.get("cause").decode()) if self._store.check(["cause"]) else ""

    def _on_broken(self) -> None:
        """On the watcher thread, because the main one may be waiting for the device, and so for the lost rank."""
        if self._has_issued and not self._is_agreeing:  # a rank that has had every vote may leave
            self._note_loss("its connection closed")

    def _note_loss(self, problem: str) -> str:
        """Find out which rank has gone and why, and leave too, which tells the others. Returns the cause."""
        self._is_lost = True
        try:
            if not (cause := self._cause()):
                gone = ", ".join(map(str, self._group.disconnected_ranks()))
                is_timeout = "Timed out" in problem or not gone
                found = "A rank stopped answering, or made another call" if is_timeout else f"Rank {gone} died or left"
                cause = self._store.compare_set("cause", "", f"{found}. Rank {self.rank} saw: {problem}").decode()
        except RuntimeError as error:
            cause = f"Rank 0, or the launcher that hosts the store, died or left: {error}"
        self._group.abort()
        with self._losing:  # NCCL must be aborted only once, and the other thread must not go on before it is
            if self._has_issued:
                collectives.abort_nccl()
                self._has_issued = False
        return cause

    def _lost_rank(self, problem: str) -> RankFailedError:
        cause = self._note_loss(problem)
        self.close()
        return RankFailedError(cause)

    def close(self) -> None:
        self._has_issued = False
        self._group.abort()
        self._watcher.join(timeout=10)  # one that woke while the interpreter exits would abort it
        atexit.unregister(self.close)
        if GroupCoordinator.current is self:
            GroupCoordinator.current = None
            host.share_among(1)


def has_other_ranks() -> bool:
    """The fake backend plays one rank of many in a single process."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def current_coordinator(advice: str = "Every rank must call a step that issues collectives.") -> Coordinator:
    """For all ranks of the default process group. Collective the first time, and after an error has ended a call."""
    if not has_other_ranks():
        return ALONE
    if GroupCoordinator.current is not None and GroupCoordinator.current.world is not dist.group.WORLD:
        GroupCoordinator.current.close()
    if GroupCoordinator.current is None:
        with warned_if_waiting(advice):
            GroupCoordinator.current = GroupCoordinator()
            host.share_among(GroupCoordinator.current.count_sharing(socket.gethostname()))
    return GroupCoordinator.current


@contextmanager
def warned_if_waiting(advice: str) -> Iterator[None]:
    text = "Rank %d has waited %.0f s for the other ranks to make the same call of autobatch. %s"
    seconds = min(_PATIENCE_SECONDS, collectives.timeout_of(dist.group.WORLD).total_seconds() / 2)
    timer = threading.Timer(seconds, logger.warning, (text, dist.get_rank(), seconds, advice))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def is_lost_connection(error: BaseException) -> bool:
    text = str(error)
    is_gloo = "gloo" in text and any(sign in text for sign in ("onnection", "Timed out", "Broken pipe", "Read error"))
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or (
        isinstance(error, RuntimeError) and is_gloo
    )
