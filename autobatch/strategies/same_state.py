"""Checking that each part of a batch finds the model as the first did, although the parts run one after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn

from autobatch.data.structure import tensors_in
from autobatch.state.containers import CONTAINERS, MOST_ITEMS
from autobatch.state.inventory import is_metric
from autobatch.state.requires_grad import SavedRequiresGrad
from autobatch.state.saved import SavedState
from autobatch.state.snapshot import Snapshot
from autobatch.state.variables import SavedVariables
from autobatch.state.wrapper_attributes import attributes_of
from autobatch.step.autograd import leaves_behind
from autobatch.strategies.errors import NotExact, StaleAnalysis

_NUMBERS, _CONTAINERS, _CONTAINER_DEPTH = frozenset({int, float, bool}), CONTAINERS | {tuple}, 4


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
        self._numbers = [self._read()]

    def _read(self) -> list[float]:
        return _numbers_in(chain.from_iterable(table.values() for table in self._tables))

    def has_moved(self) -> bool:
        """The first part may move one, as when it notes the length of a cache that it has filled."""
        return self._numbers[0] != self._numbers[-1]

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """If a later part then goes another way, a new analysis can tell which module is the cause."""
        try:
            yield
        except NotExact as refusal:
            if type(refusal) is NotExact and self.has_moved():
                raise StaleAnalysis(str(refusal)) from None
            raise

    def check(self) -> None:
        """Call it after each part's forward pass. Two parts are enough to tell."""
        if len(self._numbers) < 3:
            self._numbers.append(self._read())
            if self._numbers[1] != self._numbers[-1]:
                raise StaleAnalysis("it changes a module's attribute, which must happen once for each batch")


def _numbers_in(values: Iterable[Any], depth: int = _CONTAINER_DEPTH) -> list[float]:
    """Flags count too, and so do lengths, but not a dictionary's: it may be a cache with an entry for each shape."""
    numbers = []
    for value in values:
        if (kind := type(value)) in _NUMBERS:
            numbers.append(value)
        elif kind in _CONTAINERS and value and depth:
            items = value.values() if isinstance(value, dict) else chain([len(value)], value)
            numbers += _numbers_in(islice(items, MOST_ITEMS), depth - 1)
    return numbers


class SameResults:
    """The same for variables and plain objects. The first part may set defaults or clear, if the second does not."""

    def __init__(self, state: SavedState) -> None:
        self._state, self._parts, self._defaults = state, 0, SavedVariables([])

    def check(self) -> None:
        """Call it after each part's forward pass."""
        self._parts += 1
        if self._parts == 1:
            if names := self._state.changed_results():
                raise StaleAnalysis(f"it changes {names[0]}, which must happen once for each batch")
            holders, long_ids = self._state.holders_of_results(), self._state.rewritten_ids()
            self._defaults = SavedVariables(holders, with_flags=True, long_ids=long_ids)
        elif self._parts == 2 and self._defaults.holders_of_results():
            raise NotExact("it changes an object's attribute, which must happen once for each batch")


class SameResultsInChunks:
    """The same for a module's chunks. The rest of the step runs once, so what it has changed before them is no harm."""

    def __init__(self, state: SavedState) -> None:
        self._state, self._chunks, self._after_first = state, 0, Snapshot([])

    def check(self) -> None:
        """Call it after each chunk's forward pass."""
        self._chunks += 1
        if self._chunks == 1:
            self._after_first = Snapshot(self._state.holders_of_results(), self._state.rewritten_ids())
        elif self._chunks == 2 and self._after_first.is_outdated():
            raise StaleAnalysis("a module changes a variable or an object, which must happen once for each batch")
