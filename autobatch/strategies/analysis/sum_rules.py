"""How sums and means over the rows go through an operator. Only linear ones keep them sums and means."""

from __future__ import annotations

import math
from dataclasses import replace

from autobatch.strategies.analysis import operators
from autobatch.strategies.analysis.pair import Input, Pair
from autobatch.strategies.analysis.records import Ref
from autobatch.strategies.analysis.row_rules import follow_rows
from autobatch.strategies.analysis.values import EITHER_ANSWER, Denominator, Kind, Reading, Value, mixed

_LINEAR = operators.RESHAPES | operators.PERMUTATIONS | {"sum", "mean", "neg", "select", "slice", "unbind", "expand"}
_PURE_PRODUCTS = ("mm", "bmm", "mv", "dot")  # the others add a term
_FINITE = ("isnan", "isinf", "abs")


def follow_sums(pair: Pair) -> Value | list[Value] | None:
    """None if the operator sees only plain rows and shared tensors."""
    op, name = pair.large, pair.large.name
    live = [each for each in pair.inputs if each.value.kind is not Kind.SHARED]
    if name in ("div", "mul") and not op.arguments.get("rounding_mode") and (scaled := _scaled(pair, live)) is not None:
        return scaled
    if all(each.value.kind is Kind.ROWS and not each.value.denominators for each in live):
        return None
    first = live[0].value
    if pair.changed_numbers():
        return first if _adds_a_count(pair, live) else mixed(op, "depends on the number of rows")
    if first.kind is Kind.ROWS and len(live) == 1 and name in _LINEAR - {"mean"}:
        return follow_rows(pair)
    if any(pair.axis(index) is not None for index in range(len(op.outputs))):
        return mixed(op, "brings a statistic of the whole batch back into the rows")
    if len(live) == 1 and first.kind in (Kind.MAX, Kind.MIN):
        return _of_extreme(pair, first)
    if all(each.value.kind is Kind.SUM for each in live):
        if len(live) == 1 and (name in _LINEAR or name == "copy" or name in _PURE_PRODUCTS):
            return first
        if name in ("add", "sub", "rsub", "stack", "cat") and (added := _added(pair, live)) is not None:
            return added
        if len(live) == 1 and not first.denominators and (count := _safe_count(pair, live[0])) is not None:
            return count
    # A mean lies between its parts, and a count is zero only if they all are, so such tests agree with theirs.
    is_bounded = name in operators.COMPARISONS and (bool(first.denominators) or _is_against_zero(pair, live))
    value = mixed(op, "is not linear in a sum over the batch")
    return replace(value, same_in_parts=EITHER_ANSWER) if is_bounded or name in _FINITE else value


def _adds_a_count(pair: Pair, live: list[Input]) -> bool:
    """As in `mask.numel() - mask.sum()`, where the number is itself a sum over the rows."""
    small, large = pair.small.arguments, pair.large.arguments
    is_sum = pair.large.name in ("add", "sub", "rsub") and [each.value for each in live] == [Value(Kind.SUM)]
    if not is_sum or len(pair.inputs) > 1 or small.get("alpha") != large.get("alpha") or pair.axis() is not None:
        return False
    return pair.sizes.grows(small["other"], large["other"])


def _is_against_zero(pair: Pair, live: list[Input]) -> bool:
    return pair.large.arguments.get("other") == 0 or (len(live) > 1 and live[0].ref.id == live[1].ref.id)


def _scaled(pair: Pair, live: list[Input]) -> Value | list[Value] | None:
    """A product or quotient that keeps a sum linear, or turns it into a mean."""
    op, other = pair.large, pair.large.arguments["other"]
    is_division, changed = op.name == "div", pair.changed_numbers()
    divisor = next((each for each in live if is_division and each.name == "other"), None)
    denominator = None
    if changed:
        numbers = pair.small.arguments["other"], other
        if not pair.sizes.grows(*(numbers if is_division else (1 / (each or 1) for each in numbers))):
            return mixed(op, "depends on the number of rows, and not as a mean does")
        reading = Reading(op.key, "other" if is_division else "reciprocal")
        counts = (
            each
            for each in pair.exports
            if each.inputs[0].value == Value(Kind.SUM) and type(each.large.result) in (int, float)
        )
        count = next(
            (
                each
                for each in counts
                if math.isclose(each.large.result, other if is_division else 1 / other, rel_tol=1e-6)
            ),
            None,
        )
        denominator = Denominator(
            reading, Reading(count.large.key, "self") if count else reading, is_from_python=count is None
        )
    elif divisor is not None and divisor.value.kind in (Kind.SUM, Kind.COUNT) and not divisor.value.denominators:
        if divisor.ref.requires_grad or any(length != 1 for length in divisor.ref.shape):
            return mixed(op, "divides by a sum over the batch that has a gradient, or several values")
        reading = Reading(op.key, "other")
        denominator = (
            divisor.value.count._replace(divisor=reading) if divisor.value.count else Denominator(reading, reading)
        )
        pair.inputs, live = pair.inputs[:-1], live[:-1]
    elif divisor is not None and (divisor.value.denominators or divisor.value.kind is not Kind.ROWS):
        return None
    carried = [each.value for each in live if each.value.denominators]
    if not live or len(carried) + (denominator is not None) > 1:
        return mixed(op, "depends on the number of rows, and not as a mean does") if denominator else None
    denominators = frozenset([denominator]) if denominator else carried[0].denominators if carried else frozenset()
    if len(live) == 1 and live[0].value.kind is Kind.SUM and pair.axis() is None:
        return replace(live[0].value, denominators=denominators)
    if denominators and all(each.value.kind is Kind.ROWS for each in live):
        result = follow_rows(pair, allows_changed_numbers=True)
        value = result[0] if isinstance(result, list) else result
        return replace(value, denominators=denominators) if value.kind is Kind.ROWS else value
    return None


def _added(pair: Pair, live: list[Input]) -> Value | None:
    number = pair.large.arguments.get("other")
    is_nonzero = not isinstance(number, Ref | None) and number != 0
    has_constant = is_nonzero or any(each.value.kind is Kind.SHARED and not each.value.is_zero for each in pair.inputs)
    are_means = {bool(each.value.denominators) for each in live}
    if are_means == {True}:
        denominators = frozenset().union(*(each.value.denominators for each in live))
        has_constant = has_constant or any(each.value.has_constant for each in live)
        return Value(Kind.SUM, denominators=denominators, has_constant=has_constant)
    if are_means == {False} and not has_constant:
        return Value(Kind.SUM)
    if len(live) == 1 and is_nonzero and pair.large.name == "add":
        return _safe_count(pair, live[0])
    return mixed(pair.large, "adds a sum over the batch to a term that does not grow with it")


def _safe_count(pair: Pair, count: Input) -> Value | None:
    op = pair.large
    offset = op.arguments.get("other") if op.name == "add" and op.arguments.get("alpha") == 1 else 0
    minimum = op.arguments.get("min") if op.name in ("clamp", "clamp_min") and op.arguments.get("max") is None else 0
    if not (isinstance(offset, int | float) and isinstance(minimum, int | float) and (offset or minimum)):
        return None
    reading = Reading(op.key, count.name)
    reason = mixed(op, "adds a constant to a sum over the batch, or clamps it").reason
    return Value(Kind.COUNT, count=Denominator(reading, reading, False, offset, minimum), reason=reason)


def _of_extreme(pair: Pair, value: Value) -> Value | list[Value]:
    name = pair.large.name
    if name in operators.RESHAPES or name in (
        ("max", "amax", "any") if value.kind is Kind.MAX else ("min", "amin", "all")
    ):
        return [value, mixed(pair.large, "gives the place of the batch's largest or smallest value")]
    is_test = name in (*operators.COMPARISONS, *_FINITE, "logical_not", "bitwise_not")
    value = mixed(pair.large, "uses the largest or smallest value of the batch")
    return replace(value, same_in_parts=EITHER_ANSWER) if is_test else value
