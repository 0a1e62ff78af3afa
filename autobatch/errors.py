"""The errors that autobatch raises. The user's own exceptions pass through unchanged."""

from __future__ import annotations

from typing import Any


class AutobatchError(Exception):
    """The base of every error that autobatch raises."""


class InvalidArgumentError(AutobatchError, ValueError, TypeError):
    """An argument has the wrong type or value. Nothing was changed."""


class UnsupportedError(AutobatchError, RuntimeError):
    """The model's parallelism, or this version of torch or Lightning, cannot be handled safely."""


class NothingFitsError(AutobatchError, RuntimeError):
    """Even the smallest allowed batch runs out of memory. `report` is the `Report` of what was measured."""

    def __init__(self, message: str, report: Any) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[type[NothingFitsError], tuple[str, Any]]:
        return type(self), (str(self), self.report)


class UpdateInterruptedError(AutobatchError, RuntimeError):
    """Memory ran out inside an optimizer update, which may be half applied. Reload a checkpoint."""


class RankFailedError(AutobatchError, RuntimeError):
    """Another rank raised an error or died. The message names the rank and the cause."""
