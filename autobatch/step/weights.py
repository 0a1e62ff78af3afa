"""`weight=`: the user's word on each micro-batch's share of the loss."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from autobatch.data.micro_batches import Batch
from autobatch.errors import InvalidArgumentError

Weight = Callable[[Any], float | Tensor] | Literal["rows", "sum"]


def check_weight(weight: Weight | None) -> Weight | None:
    if not (weight is None or callable(weight) or weight in ("rows", "sum")):
        raise InvalidArgumentError(f'weight must be a function of a micro-batch, "rows" or "sum", not {weight!r}.')
    return weight


def shares_by(weight: Weight, micro_batches: list[Batch]) -> list[float]:
    if weight == "sum":
        return [1.0] * len(micro_batches)
    weights = [_checked(weight(batch.data)) for batch in micro_batches] if callable(weight) else []
    if not any(weights):  # if nothing counts, the whole batch's loss is whatever its parts' are
        weights = [batch.rows for batch in micro_batches]
    return [each / sum(weights) for each in weights]


def _checked(given: Any) -> float:
    if not (getattr(given, "ndim", 0) == 0 and hasattr(given, "__float__") and 0 <= float(given) < math.inf):
        raise InvalidArgumentError(f"weight(micro_batch) must give one finite number, 0 or more, but gave {given!r}.")
    return float(given)
