"""Checking that each part of a batch finds the model as the first did, although the parts run one after another."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from autobatch.data.structure import tensors_in
from autobatch.state.inventory import is_metric
from autobatch.state.requires_grad import SavedRequiresGrad
from autobatch.state.saved import SavedState
from autobatch.state.variables import SavedVariables
from autobatch.state.wrapper_attributes import attributes_of
from autobatch.step.autograd import leaves_behind
from autobatch.strategies.errors import NotExact, StaleAnalysis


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


class SameNumbers:
    """A step may move a number on in only some batches, as a schedule does, and the analysis may have seen none."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = [attributes_of(each) for each in modules if not is_metric(type(each))]  # type: ignore[arg-type]
        self._numbers: list[list[float]] = []

    def check(self) -> None:
        """Call it after each part's forward pass. Two parts are enough to tell."""
        if len(self._numbers) < 2:
            self._numbers.append([x for table in self._tables for x in table.values() if type(x) in (int, float)])
            if self._numbers[0] != self._numbers[-1]:
                raise StaleAnalysis("it changes a module's attribute, which must happen once for each batch")


class SameResults:
    """The same for variables and plain objects. The first part may set defaults, if the second leaves them alone."""

    def __init__(self, state: SavedState) -> None:
        self._state, self._parts, self._defaults = state, 0, SavedVariables([])

    def check(self) -> None:
        """Call it after each part's forward pass."""
        self._parts += 1
        if self._parts == 1:
            if names := self._state.changed_results():
                raise StaleAnalysis(f"it changes {names[0]}, which must happen once for each batch")
            self._defaults = SavedVariables(self._state.objects.changed() if self._state.objects else ())
        elif self._parts == 2 and self._defaults.holders_of_results():
            raise NotExact("it changes an object's attribute, which must happen once for each batch")
