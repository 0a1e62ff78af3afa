"""What is kept of a failed attempt: text and figures, never the exception, whose frames pin the activations."""

from __future__ import annotations

import re
import traceback
from dataclasses import dataclass
from typing import Any

from autobatch.distributed.abort import StoppedByPeer
from autobatch.recovery.oom import Cause, cause_of, message_of
from autobatch.units import read_bytes

_AMOUNT = r"([\d.]+) ?(bytes|[KMGT]i?B)"
_FIGURES = {
    "requested_bytes": re.compile(rf"(?:[Tt]ried|Unable) to allocate {_AMOUNT}"),
    "total_bytes": re.compile(rf"total capaci?ty of {_AMOUNT}|{_AMOUNT} total capacity"),
    "free_bytes": re.compile(rf"{_AMOUNT} (?:is )?free"),
    "allowed_bytes": re.compile(rf"{_AMOUNT} allowed"),
    "allocated_bytes": re.compile(rf"{_AMOUNT} (?:is allocated by PyTorch|already allocated)"),
    "unused_reserved_bytes": re.compile(rf"{_AMOUNT} is reserved by PyTorch but unallocated"),
}


@dataclass(frozen=True)
class Failure:
    """An error that an attempt recovered from, with the figures that its text gives."""

    cause: Cause
    message: str
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    allowed_bytes: int | None = None
    allocated_bytes: int | None = None
    unused_reserved_bytes: int | None = None
    error_type: type[BaseException] = RuntimeError
    is_own: bool = True  # False if it was another rank that failed

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        if isinstance(error, StoppedByPeer):
            return cls(Cause.OTHER, "Another rank ran out of memory.", is_own=False)
        message = message_of(error)
        figures: dict[str, Any] = {
            name: read_bytes(*filter(None, match.groups()))
            for name, pattern in _FIGURES.items()
            if (match := pattern.search(message))
        }
        return cls(cause_of(error), message, **figures, error_type=type(error))

    @property
    def is_fragmentation(self) -> bool:
        """Whether the request would have fitted, had the reserved but unused memory been in one block."""
        if self.requested_bytes is None or not self.unused_reserved_bytes:
            return False
        free = self.free_bytes or 0
        if self.allowed_bytes is not None:
            free = min(free, self.allowed_bytes - (self.allocated_bytes or 0) - self.unused_reserved_bytes)
        return self.requested_bytes <= self.unused_reserved_bytes + max(free, 0)


def clear_frames(error: BaseException) -> None:
    """Clear the frames of an error and of those raised with it, so that whoever still holds it pins no tensor."""
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        if id(link) in seen:
            continue
        seen.add(id(link))
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
        related = (link.__cause__, link.__context__, getattr(link, "inner_exception", None))
        pending += [other for other in related if isinstance(other, BaseException)]
