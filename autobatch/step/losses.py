"""Finding the loss in what a step returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def loss_in(output: Any) -> Tensor | None:
    """The `loss` of a model's output, or the sum of a mapping of losses, as a detector returns."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None and isinstance(output, Mapping) and output:
        terms = list(output.values())
        if all(isinstance(term, Tensor) and term.numel() == 1 and term.is_floating_point() for term in terms):
            loss = sum(terms[1:], terms[0])
    return loss if isinstance(loss, Tensor) else None


def loss_of(output: Any) -> Tensor | None:
    """A step may return a loss, what `loss_in` takes, or either as the first of `(loss, extras)`."""
    if isinstance(output, tuple | list) and output and not hasattr(output, "loss"):
        output = output[0]
    return output if isinstance(output, Tensor) else loss_in(output)
