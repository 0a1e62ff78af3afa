"""How each part of a step's output is joined: as it was seen to depend on the rows."""

from __future__ import annotations

import math
from dataclasses import replace
from numbers import Real
from typing import Any

from autobatch.data.joining import are_equal
from autobatch.data.structure import Path, children, is_array, is_sequence, leaves, name_of
from autobatch.strategies.analysis.dataflow import Dataflow
from autobatch.strategies.analysis.records import Op, Ref
from autobatch.strategies.analysis.values import Kind, Reading, Reason, Value
from autobatch.strategies.joining import Rule, kind_of

_RULES: dict[Kind, Any] = {Kind.SHARED: "same", Kind.SUM: "sum", Kind.MAX: "max", Kind.MIN: "min"}


class OutputReader:
    """Makes the rule for an output from its two traced forms. `reasons` gets what cannot be joined for certain."""

    def __init__(self, flow: Dataflow, misalignment: Reason | None, *, is_batch_all_tensors: bool) -> None:
        self._flow, self._misalignment = flow, misalignment
        self._can_python_count = bool(flow.exports) or not is_batch_all_tensors
        self.reasons: list[Reason] = []
        self.returned_exports: set[int] = set()
        # Whether only values for single rows, or values that are the same for any rows, were seen.
        self.is_per_row = True
        self.made_outside: Reason | None = None  # for the first list or array that Python or NumPy has made

    def rule_for(self, small: Any, large: Any, path: Path = ()) -> Rule:
        return replace(self._rule_for(small, large, path), kind=kind_of(large))

    def _rule_for(self, small: Any, large: Any, path: Path) -> Rule:
        sizes = self._flow.sizes
        if isinstance(large, Ref) and isinstance(small, Ref):
            value = self._flow.values.get(large.id) if self._misalignment else self._flow.value_of(small, large)
            return self._for_value(
                value or Value(Kind.MIXED, reason=self._misalignment), small.shape, large.shape, path
            )
        if is_array(large) and large.ndim and is_array(small):
            exported = [pair.inputs[0].value for pair in self._flow.exports if pair.large.result is large]
            value = exported[0] if exported else Value(Kind.MIXED, reason=self._note_made_outside(path))
            return self._for_value(value, small.shape, large.shape, path)
        if (
            is_sequence(large)
            and is_sequence(small)
            and len(small) != len(large)
            and sizes.grows(len(small), len(large))
        ):
            self._note_items(large, path)
            return Rule("items")
        entries, others = children(large), children(small) or {}
        is_exported = is_sequence(large) and any(_is_same(pair.large.result, large) for pair in self._exported_lists())
        if entries is not None and others.keys() == entries.keys() and not is_exported:
            return Rule(
                "fields", fields={key: self.rule_for(others[key], entries[key], (*path, key)) for key in entries}
            )
        return self._for_plain(small, large, path)

    def _exported_lists(self) -> list[Any]:
        return [pair for pair in self._flow.exports if type(pair.large.result) is list]

    def _note_items(self, items: Any, path: Path) -> None:
        """Python has made an item for each row, which is as sure as what it made them from."""
        for pair in self._exported_lists():
            source, identities = (
                pair.inputs[0],
                [[id(x) for _, x in leaves(each)] for each in (pair.large.result, items)],
            )
            if pair.large.is_returned and identities[0] == identities[1]:
                self._for_value(source.value, pair.small.arguments["self"].shape, source.ref.shape, path)
                return
        sources = [
            pair.inputs[0].value for pair in self._flow.exports if not isinstance(pair.large.result, int | float)
        ]
        doubts = [
            value.reason or Reason("a list is made from a statistic of the batch")
            for value in sources
            if value.kind is not Kind.ROWS
        ]
        reason = self._note_made_outside(path)
        self.reasons += doubts or [self._misalignment or reason]

    def _note_made_outside(self, path: Path) -> Reason:
        reason = Reason(f"{name_of(path, 'output')} is worked out outside torch", False)
        self.made_outside = self.made_outside or reason
        return reason

    def _for_plain(self, small: Any, large: Any, path: Path) -> Rule:
        if isinstance(large, type) and large.__module__.startswith("transformers.") and "Cache" in large.__name__:
            return Rule("none")  # keys and values for the next token, which Hugging Face models add unasked
        exports = [pair for pair in self._flow.exports if isinstance(pair.large.result, int | float | list)]
        matching = [
            pair for pair in exports if _is_same(pair.small.result, small) and _is_same(pair.large.result, large)
        ]
        values = {pair.inputs[0].value for pair in matching}
        if len(values) == 1 and not isinstance(large, list):
            self.returned_exports.update(map(id, matching))
            rule = self._for_value(values.pop(), (), (), path)
            return _unless_by_chance(rule, large, [pair.large for pair in matching])
        are_extremes = all(value.kind in (Kind.MIN, Kind.MAX) for value in values)  # equal parts give that same value
        if are_extremes and (small is large or _is_same(small, large)):  # a join checks that it stays so
            # On copies of one row, a count that Python makes may stay at zero, and one of distinct values at one.
            may_be_count = isinstance(large, Real) and not isinstance(large, bool) and large in (0, 1)
            return Rule("same", only_value=large if may_be_count and self._can_python_count else None)
        self.is_per_row = False
        is_growing = (
            isinstance(large, int | float) and isinstance(small, int | float) and self._flow.sizes.grows(small, large)
        )
        # The number of rows, or a product of it with means over rows.
        values = (
            set() if type(large) is int and large == self._flow.sizes.large else {p.inputs[0].value for p in exports}
        )
        is_linear = all(each.kind is Kind.SUM and all(d.is_by_rows for d in each.denominators) for each in values)
        if is_growing and any(each.denominators for each in values):  # on copies of a row, any function of a mean grows
            means = [pair.large.result for pair in exports if isinstance(pair.large.result, float)]
            is_linear &= any(_is_whole_multiple(large, each) for each in [*means, sum(means)])
        if is_growing and is_linear and not self._misalignment:
            self.returned_exports.update(map(id, exports if values else ()))
            return Rule("sum")
        self.reasons.append(Reason(f"{name_of(path, 'output')} cannot be put together from its parts"))
        return Rule("sum" if is_growing else "guess")

    def _for_value(self, value: Value, small: tuple[int, ...], large: tuple[int, ...], path: Path) -> Rule:
        axis, name = self._flow.sizes.axis_of(small, large), name_of(path, "output")
        has_rows = axis is not None and axis >= 0
        if value.kind is Kind.ROWS and has_rows:
            if not value.can_concatenate(large, self._flow.sizes.large):
                self.reasons.append(Reason(f"{name} depends on the places or the number of the rows"))
        elif value.kind in _RULES and axis is None:
            self.is_per_row &= value.kind is Kind.SHARED
            return Rule(
                "mean" if value.denominators else _RULES[value.kind],
                denominators=value.denominators,
                has_constant=value.has_constant,
                may_have_rows=False,
            )
        else:
            self.is_per_row &= has_rows
            self.reasons.append(value.reason or Reason(f"{name} cannot be put together from its parts"))
        return Rule("cat", axis) if has_rows and axis is not None else Rule("guess", may_have_rows=axis is not None)


def _unless_by_chance(rule: Rule, output: Any, exports: list[Op]) -> Rule:
    """The output equals these numbers. At 0 or 1 so does much that is made of them, such as `correct / len(batch)`."""
    identical = [op for op in exports if op.number is output]
    # Python keeps one object for each small integer, so for those only the real micro-batches can tell.
    if output not in (0, 1) or (identical and not isinstance(output, int)):
        return rule
    return replace(rule, only_value=output, origins=frozenset(Reading(op.key, "result") for op in identical))


def _is_whole_multiple(value: float, unit: float) -> bool:
    return math.isclose(value, round(value / unit) * unit) if unit and math.isfinite(value / unit) else not value


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) or isinstance(b, list):  # `==` would give an array if an item, or the other side, is NumPy's
        return isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and all(map(_is_same, a, b))
    if is_array(a) or is_array(b):
        return bool(getattr(a, "ndim", 0) == getattr(b, "ndim", 0) == 0 and a == b)
    return are_equal(a, b) or (isinstance(a, float) and isinstance(b, float) and math.isnan(a) and math.isnan(b))
