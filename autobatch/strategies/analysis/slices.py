"""Making torch show the slices that it skips, as `x[:16, 0]` does while `x` has only a few rows."""

from __future__ import annotations

from typing import Any

from torch import Tensor

NO_BOUND = 2**62


def never_skipped(index: Any) -> Any:
    """The same index. torch skips only a slice that starts at 0, so these start far before the beginning instead."""
    if type(index) is tuple:
        return tuple(map(never_skipped, index))
    if type(index) is slice and index.stop is not None and not isinstance(index.start, Tensor) and not index.start:
        return slice(-NO_BOUND, index.stop, index.step)
    return index
