"""Keeping the ranks in step: they try together, and succeed, retry or fail together."""

from __future__ import annotations

import atexit
import enum
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from autobatch.errors import RankFailedError
from autobatch.parallel.ballot import Ballot
from autobatch.parallel.collectives import answer_locally, check_interceptable, intercepted
from autobatch.parallel.fence import Fence, StoppedByPeer
from autobatch.parallel.wrapper import require

logger = logging.getLogger("autobatch")
# How long a live rank's watcher may take to answer, once a lost connection suggests that some rank is dead.
_ROLL_CALL = timedelta(seconds=10)
_LOST = "lost"
_NO_FENCE = nullcontext()


class Verdict(enum.IntEnum):
    PASSED = 0
    RETRY = 1
    FATAL = 2


class OneRank:
    """The protocol, with nobody to agree with.

    An attempt is `begin`, then work inside `fenced`, then `commit`. After an error from any of them comes `settle`
    to try again, or `abandon` to give up.
    """

    rank, world_size = 0, 1

    def largest(self, *values: int) -> list[int]:
        return list(values)

    def count_sharing(self, identity: str | None) -> int:
        """How many ranks give this same identity, unless it is None."""
        return 1

    def begin(self, *values: int) -> list[int]:
        return list(values)

    def fenced(self, is_recoverable: Callable[[BaseException], bool]) -> AbstractContextManager[None]:
        return _NO_FENCE

    def alone(self) -> AbstractContextManager[None]:
        """Answer collectives locally, so that this rank can run steps of its own."""
        return nullcontext()

    def commit(self, *values: int, is_last: bool = True) -> list[int]:
        """Raise `StoppedByPeer` unless every rank has come this far. Gives the largest of each value."""
        return list(values)

    def settle(self, device: torch.device, groups: Sequence[Any], make_room: Callable[[], None]) -> None:
        """Return once no collective of the failed attempt is under way."""

    def abandon(self, error: BaseException, device: torch.device, groups: Sequence[Any]) -> None:
        """Make the other ranks raise too. May raise a `RankFailedError` that explains `error` better."""


class ManyRanks(OneRank):
    _generations = count()
    _current: ManyRanks | None = None

    def __init__(self) -> None:
        check_interceptable()
        require(dist.distributed_c10d, "collectives", "_get_default_store _world")
        self.rank, self.world_size, self._world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
        self._timeout = _timeout_of(self._world)
        prefix = f"autobatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(self._generations)}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        try:
            self._ballot = Ballot(dist.PrefixStore("ballot", self._store), self.rank, self.world_size, self._timeout)
        except (RuntimeError, OSError) as error:
            raise RankFailedError(
                f"Rank {self.rank} could not join the others within {self._timeout}: {error}. Call autobatch on all "
                "ranks, in the same order. If the hosts have several networks, name one in GLOO_SOCKET_IFNAME."
            ) from error
        self._fence = Fence(self._store, self.rank, self.world_size)
        self._counts = count()
        self._is_attempting = False
        self._verdict: Verdict | None = None
        atexit.register(self._close)

    @classmethod
    def shared(cls) -> ManyRanks:
        """Collective the first time, and after a failure has broken the ranks up."""
        if cls._current is not None and cls._current._world is not dist.group.WORLD:
            cls._current._close()
        if cls._current is None:
            cls._current = cls()
        return cls._current

    def largest(self, *values: int) -> list[int]:
        try:
            return self._ballot.largest(values)
        except OSError as error:
            raise self._break_up(str(error)) from None

    def count_sharing(self, identity: str | None) -> int:
        key = f"sharing/{next(self._counts)}/{identity}"
        self._store.add(key, 1)
        self.largest(0)
        sharing = int(self._store.add(key, 0))
        self.largest(0)  # or the rank that hosts the store might exit before the others have read it
        return 1 if identity is None else sharing

    def begin(self, *values: int) -> list[int]:
        self._fence.open()
        agreed = self.largest(*values)
        self._is_attempting, self._verdict = True, None
        return agreed

    @contextmanager
    def fenced(self, is_recoverable: Callable[[BaseException], bool]) -> Iterator[None]:
        try:
            with intercepted(self._fence.admit):
                yield
        except Exception as error:
            if not self._fence.is_closed or is_recoverable(error) or self._is_raised_elsewhere_too(error):
                raise
            # This rank may have computed with a dummy's zeros. If the error is real, the retry raises it again.
            logger.warning("Ignoring %r, which was raised after another rank had failed.", error)
            raise StoppedByPeer from None

    def alone(self) -> AbstractContextManager[None]:
        return intercepted(answer_locally)

    def commit(self, *values: int, is_last: bool = True) -> list[int]:
        verdict, *agreed = self.largest(Verdict.PASSED, *values)
        if verdict != Verdict.PASSED:
            self._verdict = Verdict(verdict)
            raise StoppedByPeer
        self._is_attempting = not is_last
        return agreed

    def settle(self, device: torch.device, groups: Sequence[Any], make_room: Callable[[], None]) -> None:
        if self._is_attempting and self._end_attempt(Verdict.RETRY, device, groups, make_room) is Verdict.FATAL:
            raise RankFailedError(self._cause())

    def abandon(self, error: BaseException, device: torch.device, groups: Sequence[Any]) -> None:
        if isinstance(error, RankFailedError):
            return
        if _is_lost_connection(error):
            raise self._break_up(str(error)) from error
        with suppress(RuntimeError):
            self._store.compare_set("cause", "", f"Rank {self.rank} raised {_summary(error)}")
        if self._is_attempting:
            with suppress(Exception):  # this rank's own error is the one to show
                self._end_attempt(Verdict.FATAL, device, groups, lambda: None)
        self._close()

    def _end_attempt(
        self, verdict: Verdict, device: torch.device, groups: Sequence[Any], make_room: Callable[[], None]
    ) -> Verdict:
        self._is_attempting = False
        if self._verdict is None:
            is_suspicious = self._fence.raise_alarm() == _LOST
            if is_suspicious or self._fence.silent_ranks(self._timeout):
                raise self._break_up("another rank stopped answering")
            make_room()
            self._fence.catch_up(device, make_room)
            self._verdict = Verdict(self.largest(verdict)[0])
        for group in groups:  # gloo may still be writing into gradients. A device is synchronised by the reset.
            if "gloo" in dist.get_backend(group):
                group._get_backend(torch.device("cpu")).barrier().wait()  # the group's own would allocate
        if self._verdict is Verdict.FATAL:
            self._close()
        return self._verdict

    def _is_raised_elsewhere_too(self, error: Exception) -> bool:
        return _is_lost_connection(error) or f"raised {type(error).__name__}:" in self._cause()

    def _cause(self) -> str:
        return str(self._store.get("cause").decode()) if self._store.check(["cause"]) else ""

    def _break_up(self, problem: str) -> RankFailedError:
        """A rank has gone. Find out which and why, and pass the news on by leaving too."""
        self._is_attempting = False
        try:
            cause = self._cause()
            self._fence.raise_alarm(_LOST)
            if not cause:
                silent = self._fence.silent_ranks(min(_ROLL_CALL, self._timeout))
                found = (
                    f"Rank {', '.join(map(str, silent))} died or stopped answering"
                    if silent
                    else ("A rank is alive but did not make the same call as the others")
                )
                cause = self._store.compare_set("cause", "", f"{found}. Rank {self.rank} saw: {problem}").decode()
        except RuntimeError as error:
            cause = f"Rank 0, or the launcher that hosts the store, died or left: {error}"
        self._close()
        return RankFailedError(cause)

    def _close(self) -> None:
        if ManyRanks._current is self:
            ManyRanks._current = None
            atexit.unregister(self._close)
            self._ballot.close()
            self._fence.close()


def current_ranks() -> OneRank:
    """All the ranks of the default process group, if there are several."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    # The fake backend plays one rank of many in a single process.
    return ManyRanks.shared() if is_distributed and dist.get_backend() != "fake" else OneRank()


def _timeout_of(group: Any) -> timedelta:
    with suppress(AttributeError, IndexError, RuntimeError):
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
        return timeout
    return dist.constants.default_pg_timeout


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:2000]}"


def _is_lost_connection(error: BaseException) -> bool:
    text = str(error)
    is_gloo = "gloo" in text and any(sign in text for sign in ("onnection", "Timed out", "Broken pipe", "Read error"))
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or (
        isinstance(error, RuntimeError) and is_gloo
    )
