"""How rows go through an operator: apart, reduced into a sum or an extreme, or mixed."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from autobatch.strategies.analysis import operators, rows
from autobatch.strategies.analysis.index_rules import follow_index
from autobatch.strategies.analysis.pair import IRREGULAR, Input, Pair
from autobatch.strategies.analysis.slices import NO_BOUND
from autobatch.strategies.analysis.values import SHARED, Denominator, Kind, Reading, Value, mixed

_NONE, _MEAN = 0, 1  # torch's codes for `reduction`
_REDUCED = {
    **dict.fromkeys(("sum", "nansum", "mean", "count_nonzero"), Kind.SUM),
    **dict.fromkeys(("max", "amax", "any", "_is_any_true"), Kind.MAX),
    **dict.fromkeys(("min", "amin", "all", "_is_all_true"), Kind.MIN),
}


def follow_rows(pair: Pair, *, allows_changed_numbers: bool = False) -> Value | list[Value]:
    """For an operator whose inputs are rows or shared."""
    op, name = pair.large, pair.large.name
    live = [each for each in pair.inputs if each.value.kind is Kind.ROWS]
    if not op.outputs:
        return SHARED
    if pair.changed_numbers() and not allows_changed_numbers:
        return mixed(op, "depends on the number of rows")
    if pair.axis() == IRREGULAR:
        return mixed(op, "pairs rows with each other, or takes only some of them")
    if op.arguments.get("scale_grad_by_freq") and op.is_grad_enabled and op.arguments["weight"].requires_grad:
        return mixed(op, "scales its gradient by how often each index occurs in the whole batch")
    if (indexed := follow_index(pair, live)) is not None:
        return indexed
    if name in operators.RESHAPES:
        return _reshaped(pair, live[0])
    if name in operators.POINTWISE_LOSSES or name in operators.CLASS_LOSSES:
        return _loss(pair, live)
    if name in operators.MATRIX_PRODUCTS:
        return _product(pair, live)
    if name in operators.PERMUTATIONS or name in operators.POINTWISE or name == "expand" or op.is_pointwise:
        return _apart(pair, live)
    if name == "as_strided" and _is_one_pixel(live[0].ref.shape, op.arguments):
        return _apart(pair, live)
    if name == "repeat":
        return _repeated(pair, live[0])
    if name in operators.ALONG_DIMS:
        return _along_dims(pair, live)
    verdicts = {
        operators.keeps_rows_apart(name, op.arguments, each.name, each.value.axis, len(each.ref.shape)) for each in live
    }
    if None in verdicts:
        return mixed(op, "is not known to treat rows apart", is_certain=False)
    if False in verdicts:
        return mixed(
            op, "takes statistics of the whole batch" if operators.is_batch_norm(name) else "works along the rows"
        )
    return _apart(pair, live)


def follow_resharding(pair: Pair) -> Value:
    """For DTensor's all-gather and reduce-scatter, which stack the ranks' parts along the first axis or take one."""
    value, ranks = pair.inputs[0].value, pair.large.arguments["group_size"]
    if value.axis or value.owners is None:
        return replace(value, is_arange=False)
    if "gather" in pair.large.name:
        return replace(value, is_arange=False, owners=rows.merged(value.owners * ranks))
    part = rows.sliced(value.owners, 0, pair.large.outputs[0].shape[0], 1, pair.sizes.large)
    if part is None or rows.merged(part * ranks) != value.owners:
        return mixed(pair.large, "deals the rows out among the ranks")
    return replace(value, is_arange=False, owners=part)


def _is_one_pixel(shape: tuple[int, ...], view: dict[str, Any]) -> bool:
    """Whether `as_strided` only relabels the strides of what has been pooled to one pixel."""
    is_pooled = len(shape) > 2 and math.prod(shape[2:]) == 1 and not view["storage_offset"]
    return is_pooled and view["size"] == list(shape) and view["stride"][:2] == [shape[1], 1]


def _agreed(pair: Pair, live: list[Input]) -> Value:
    """The rows that all these inputs have, if they have them in the same places."""
    owners = {each.value.owners for each in live} - {None}
    if len(owners) > 1 or len({each.ref.shape[each.value.axis] for each in live}) > 1:
        return mixed(pair.large, "combines positions of different rows")
    positional = [each.value.is_positional for each in live]
    return Value(
        Kind.ROWS,
        owners=next(iter(owners), None),
        is_positional=any(positional) and not (pair.large.name in ("eq", "ne") and positional == [True, True]),
        is_arange=live[0].value.is_arange and pair.large.name in ("expand", "slice", *operators.PERMUTATIONS),
        is_ragged=any(each.value.is_ragged for each in live),
        denominators=live[0].value.denominators,
    )


def _apart(pair: Pair, live: list[Input]) -> Value | list[Value]:
    """Each output that has the same row axis gets those rows. Others, such as a kernel's workspace, must go unused."""
    if (value := _agreed(pair, live)).kind is Kind.MIXED:
        return value
    length, unknown = live[0].ref.shape[live[0].value.axis], mixed(pair.large, "reduces the rows in its own way")
    axes = [pair.axis(index) for index in range(len(pair.outputs))]
    return [
        replace(value, axis=axis) if axis is not None and axis >= 0 and ref.shape[axis] == length else unknown
        for axis, ref in zip(axes, pair.large.outputs, strict=True)
    ]


def _reshaped(pair: Pair, source: Input) -> Value:
    value, axis = source.value, pair.axis()
    if axis is None:
        return mixed(pair.large, "loses the rows")
    shape, new_shape = source.ref.shape, pair.large.outputs[0].shape
    if value.owners is None and rows.lies_within(new_shape, axis, shape, value.axis):
        return replace(value, axis=axis)
    owners = rows.reshaped(pair.owners_of(source), shape, value.axis, new_shape, axis)
    return mixed(pair.large, "regroups the rows") if owners is None else replace(value, axis=axis, owners=owners)


def _repeated(pair: Pair, source: Input) -> Value:
    value, axis = replace(source.value, is_arange=False), pair.axis() or 0
    if (times := pair.large.arguments["repeats"][axis]) == 1:
        return replace(value, axis=axis)
    # Noise may go to any row, but its copies must go to the same one.
    return replace(value, axis=axis, owners=rows.merged(pair.owners_of(source) * times))


def _reduced(pair: Pair, source: Value, kind: Kind, mean_by: str | None = None, *, is_by_rows: bool = True) -> Value:
    if source.kind is Kind.MIXED:
        return source
    if source.is_positional or (source.denominators and (mean_by or kind is not Kind.SUM)):
        return mixed(pair.large, "reduces values that depend on the places or the number of the rows")
    if mean_by is None:
        return Value(kind, denominators=source.denominators)
    reading = Reading(pair.large.key, mean_by)
    return Value(kind, denominators=frozenset([Denominator(reading, reading, is_by_rows and not source.is_ragged)]))


def _loss(pair: Pair, live: list[Input]) -> Value | list[Value]:
    op = pair.large
    is_classes, ndim = op.name in operators.CLASS_LOSSES, len(op.arguments["self"].shape)
    if is_classes and any(
        each.name == "weight" or (each.name == "self" and each.value.axis == min(1, ndim - 1)) for each in live
    ):
        return mixed(op, "has rows among its classes")
    if not is_classes and len({each.value.axis - len(each.ref.shape) for each in live}) > 1:
        return mixed(op, "pairs rows with each other")
    if op.arguments["reduction"] == _NONE:
        return _apart(pair, live)
    is_weighted = op.name.startswith("nll_loss")
    mean_by = "total weight" if is_weighted else "rows" if is_classes else "elements"
    mean_by_if_any = mean_by if op.arguments["reduction"] == _MEAN else None
    loss = _reduced(pair, _agreed(pair, live), Kind.SUM, mean_by_if_any, is_by_rows=not is_weighted)
    return [loss, Value(Kind.SUM)][: len(op.outputs)]


def _product(pair: Pair, live: list[Input]) -> Value | list[Value]:
    if pair.axis() is not None:  # an input with rows on the axis that is summed over would need two row axes
        return _apart(pair, live)
    if len(live) == 2 == len(pair.inputs):
        return _reduced(pair, _agreed(pair, live), Kind.SUM)
    return mixed(pair.large, "works along the rows")


def _along_dims(pair: Pair, live: list[Input]) -> Value | list[Value]:
    op, source = pair.large, live[0]
    dims = op.arguments.get("dim", op.arguments.get("dims", op.arguments.get("dimension")))
    dims = [op.arguments["dim1"], op.arguments["dim2"]] if op.name == "diagonal" else dims
    ndim = len((source.ref if op.name in ("cat", "stack") else pair.inputs[0].ref).shape)
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    if op.name == "stack" or not any(dim % max(ndim, 1) == each.value.axis for dim in dims for each in live):
        if op.name == "cat" and any(
            each.value.kind is Kind.SHARED and math.prod(each.ref.shape) for each in pair.inputs
        ):
            return mixed(op, "joins rows with something shared")
        if op.name == "index_fill" and any(each.name == "index" for each in live):
            return mixed(op, "applies each row's index to all rows")
        if op.name.startswith("scatter") and any(each.ref.shape for each in pair.inputs if each not in live):
            return mixed(op, "matches rows with something shared by their place in the batch")  # it never broadcasts
        return _apart(pair, live)
    if op.name in ("slice", "select") and source.value.owners is None and pair.axis() is None:
        return SHARED  # one of rows that are all alike
    if op.name == "aminmax":
        return [_reduced(pair, source.value, kind) for kind in (Kind.MIN, Kind.MAX)]
    if op.name in _REDUCED:
        value = _reduced(pair, source.value, _REDUCED[op.name], "elements" if op.name == "mean" else None)
        return [value, mixed(op, "gives the place of a row")][: len(op.outputs)]
    length = source.ref.shape[source.value.axis]
    owners = [pair.owners_of(each) for each in live]
    if op.name == "cat" and len(live) == len(pair.inputs):
        flags: dict[str, Any] = {
            key: any(getattr(each.value, key) for each in live) for key in ("is_positional", "is_ragged")
        }
        return replace(
            source.value, owners=rows.merged(each for part in owners for each in part), is_arange=False, **flags
        )
    if op.name in ("slice", "split", "split_with_sizes", "unsafe_split"):
        start, step, parts = op.arguments.get("start") or 0, op.arguments.get("step", 1), []
        # A fixed bound, as in `x[:16]`, takes all of a few rows and only some of many. The 1 in `x[1::2]` is no bound.
        names = ("end", "split_size") if 0 <= start < step else ("start", "end", "split_size")
        bounds = ((pair.small.arguments.get(name), op.arguments.get(name)) for name in names)
        if any(small == large and large and abs(large) < NO_BOUND for small, large in bounds):
            return mixed(op, "takes a fixed number of rows")
        start = max(start + length, 0) if start < 0 else start
        for index, ref in enumerate(op.outputs):
            stop = start + ref.shape[source.value.axis] * step
            taken = rows.sliced(owners[0], start, stop, step, pair.sizes.large)
            is_whole_rows = taken is not None and pair.axis(index) == source.value.axis
            parts.append(
                replace(source.value, owners=taken, is_arange=source.value.is_arange and taken == owners[0])
                if is_whole_rows
                else mixed(op, "takes only some of the rows")
            )
            start = stop
        return parts
    return mixed(op, "works along the rows")
