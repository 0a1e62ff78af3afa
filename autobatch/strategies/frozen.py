"""Checking that code which freezes or unfreezes weights trains the same ones in every part of a batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from autobatch.data.structure import tensors_in
from autobatch.state.requires_grad import SavedRequiresGrad
from autobatch.step.autograd import leaves_behind
from autobatch.strategies.errors import NotExact


class FrozenWeights:
    """Each part starts from the `requires_grad` that the last one left, which the whole batch would not have seen."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._before = SavedRequiresGrad(parameters)
        self._first: dict[int, bool] | None = None

    def check(self, output: Any) -> None:
        """Call it after each part's forward pass."""
        changed = self._before.changed()
        reached = set(map(id, leaves_behind(tensors_in(output)))) if changed else set()
        trained = {id(each): each.requires_grad and id(each) in reached for each in changed}
        if self._first is None:
            self._first = trained
        elif trained != self._first:
            raise NotExact("it freezes or unfreezes weights, so that the parts of a batch would train different ones")
