"""Results that a step works out but does not use, such as a loss term during warm-up, which it may use later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from autobatch.data.structure import tensors_in
from autobatch.memory.storages import tensors_among
from autobatch.strategies.analysis.records import Key, Op, Ref
from autobatch.strategies.analysis.sites import Site
from autobatch.strategies.analysis.values import Kind, Value
from autobatch.strategies.errors import StaleAnalysis


def unused_operators(ops: Sequence[Op], values: Mapping[int, Value], outputs: Iterable[Ref]) -> frozenset[Key]:
    """Those that lead to none of the outputs, and whose results depend on several rows or on their places.

    Their keys count from the first of `ops`, as they do in a pass that runs only these.
    """
    used, unused, calls = used_operators(ops, outputs), set(), Counter[tuple[Site, str]]()
    for op in ops:
        calls[op.key[:2]] += 1
        is_idle = op.key not in used and not op.key[0].is_harmless
        if is_idle and any(_joins_rows(values.get(ref.id)) for ref in op.outputs):
            unused.add((*op.key[:2], calls[op.key[:2]]))
    return frozenset(unused)


def used_operators(ops: Sequence[Op], outputs: Iterable[Ref]) -> set[Key]:
    needed, used = {ref.id for ref in outputs}, set()
    for op in reversed(ops):
        if any(ref.id in needed for ref in op.outputs):
            needed.update(ref.id for _, ref in op.inputs())
            used.add(op.key)
    return used


def _joins_rows(value: Value | None) -> bool:
    if value is None or value.kind in (Kind.SHARED, Kind.UNINITIALIZED):
        return False
    return value.kind is not Kind.ROWS or value.is_positional or bool(value.denominators)


class UnusedResults:
    """Follows such results through a real forward pass."""

    def __init__(self) -> None:
        self._sites = WeakIdKeyDictionary()  # for each tensor that comes of one: the line that made that

    def add(self, result: Any, site: Site) -> None:
        for tensor in tensors_among(result):
            self._sites.setdefault(tensor, site)

    def follow(self, inputs: Any, result: Any) -> None:
        """Call it for each operator."""
        if self._sites and (site := next(filter(None, map(self._sites.get, tensors_among(inputs))), None)):
            self.add(result, site)

    def check(self, output: Any) -> None:
        if self._sites and (site := next(filter(None, map(self._sites.get, tensors_in(output))), None)):
            raise StaleAnalysis(f"the result at {site} is now used, as it was not before")
