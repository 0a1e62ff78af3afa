"""Following the rows through two traces of one step, on fewer and on more copies of a row.

Copies take the same path, so the operators line up, and the dimension that differs in a tensor is its row axis.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from autobatch.strategies.analysis import operators, rows
from autobatch.strategies.analysis.flags import follow_mixed, same_in_parts
from autobatch.strategies.analysis.pair import Pair, Sizes
from autobatch.strategies.analysis.records import Key, Op, Ref
from autobatch.strategies.analysis.row_rules import follow_resharding, follow_rows
from autobatch.strategies.analysis.sum_rules import follow_sums
from autobatch.strategies.analysis.trace import Trace
from autobatch.strategies.analysis.values import SHARED, Kind, Reason, Value, mixed

_ONE_DRAW = "makes one random draw for the whole batch"


class Dataflow:
    """The `Value` of each tensor of the larger trace."""

    def __init__(self, small: Trace, large: Trace, sizes: Sizes) -> None:
        self.small, self.large, self.sizes = small, large, sizes
        self.values: dict[int, Value] = {}
        self.row_of_item: dict[int, int] = {}  # for the tensors of a list that has an item for each row
        self._unbound: set[int] = set()  # those of them that came from a ragged tensor
        self.exports: list[Pair] = []  # the operators by which something of the batch left torch
        self._varying: set[Key] = set()
        self.branch: Reason | None = None  # set if the step looks at the batch in a way that no split can repeat
        self.exported_draw: Reason | None = None  # set if Python sees a random value, and may use it for all rows
        self.mixed_counts: list[Reason] = []  # for lengths that grow with the rows, but may not add up over them
        self._noise: set[int] = set()  # the tensors that come of random draws, and not of the batch

    def varying(self) -> frozenset[Key]:
        """The operators whose numbers are known to change with the rows."""
        return frozenset(self._varying)

    def value_of(self, small: Ref, large: Ref) -> Value:
        if large.id in self.values:
            return self.values[large.id]
        is_same = self.small.tensors.sources.get(small.id) == self.large.tensors.sources.get(large.id)
        if is_same and small.shape == large.shape and large.id not in self.row_of_item:
            return SHARED
        return Value(Kind.MIXED, reason=Reason("the step handles the rows one by one, or outside torch", False))

    def rows_value(self, small: Ref, large: Ref, **details: Any) -> Value:
        """For a tensor that comes from outside: rows in equal blocks along the axis that differs, if one does."""
        if (axis := self.sizes.axis_of(small.shape, large.shape)) is None:
            return SHARED
        if axis < 0:
            return Value(Kind.MIXED, reason=Reason("an input does not grow in proportion to the rows", False))
        if large.shape[axis] % self.sizes.large:  # as with one value for each pair of rows
            return Value(Kind.MIXED, reason=Reason("several rows share each part of an input", False))
        return Value(Kind.ROWS, axis, rows.in_blocks(large.shape[axis], self.sizes.large), **details)

    def follow(self, small_ops: Iterable[Op], large_ops: Iterable[Op]) -> Reason | None:
        """Returns why not, if the operators do not line up."""
        small_ops, large_ops = list(small_ops), list(large_ops)
        for small, large in zip(small_ops, large_ops, strict=False):
            if small.key[:2] != large.key[:2]:
                return Reason(f"the operators at {large.key[0]} change with the number of rows", False)
            pair = Pair(small, large, self.sizes, self.value_of, self.small.contents, self.large.contents, self.exports)
            made = pair.made_numbers() if large.name == "lift_fresh" and pair.is_alike else (None, None)
            if pair.changed_numbers() or made[0] != made[1]:
                self._varying.add(large.key)
            value = self._value(pair)
            for index, ref in enumerate(large.outputs):
                self.values[ref.id] = value[index] if isinstance(value, list) else value
            self._note_noise(pair)
            if large.name in operators.SHAPED_BY_VALUES and pair.is_alike:
                self._note_length(pair)
        if len(small_ops) != len(large_ops):
            return Reason("the number of operators changes with the number of rows", False)
        return None

    def _value(self, pair: Pair) -> Value | list[Value]:
        op = pair.large
        if (stacked := self._stacked_items(pair)) is not None:
            return stacked
        self._note_items(pair)
        if not pair.is_alike:
            return mixed(op, "takes the rows one by one", is_certain=False)
        if op.name.startswith("higher order::"):  # its functions may read the rows without taking them as arguments
            return mixed(op, "is not known to treat rows apart", is_certain=False)
        if op.name == operators.WRITTEN_OUTSIDE:
            return mixed(op, "has changed what is read there", is_certain=False)
        if op.name in operators.SHAPE_COMPARISONS:
            return SHARED
        if _overwrites(op):
            # The old values are gone, but a write through a view must still go to its own rows' places.
            target = pair.inputs[0].value
            if not (target.kind is Kind.MIXED or (target.owners and op.name in operators.POINTWISE)):
                pair.inputs = pair.inputs[1:]
        elif op.name in operators.FACTORIES | operators.UNINITIALIZED | operators.RANDOM_FACTORIES:
            pair.inputs = []
        kinds = {each.value.kind for each in pair.inputs}
        if not op.outputs and kinds - {Kind.SHARED} and not (op.key[0].is_harmless or op.is_for_show):
            self._note_export(pair)
        if Kind.MIXED in kinds:
            return follow_mixed(pair)
        if op.name == "written through a view":
            return self._written(pair)
        if Kind.UNINITIALIZED in kinds:
            if op.name in operators.RESHAPES | operators.PERMUTATIONS | {"slice", "select"}:
                return Value(Kind.UNINITIALIZED)
            return mixed(op, "reads what a kernel outside torch's dispatcher wrote", is_certain=False)
        if kinds <= {Kind.SHARED}:
            return self._made(pair)
        if op.is_dtensors_own and kinds == {Kind.ROWS} and op.name.endswith(("into_tensor", "scatter_tensor")):
            return follow_resharding(pair)
        if "::" in op.name and op.name not in operators.QUANTIZED_LINEARS:
            return mixed(op, "is not known to treat rows apart", is_certain=op.name.startswith(("c10d", "_c10d")))
        return follow_sums(pair) or follow_rows(pair)

    def _note_noise(self, pair: Pair) -> None:
        """Noise may differ between the rows. What they share would be drawn again in each micro-batch."""
        others = [each.value for each in pair.inputs if each.ref.id not in self._noise]
        if not self._draws(pair.large) and len(others) == len(pair.inputs):
            return
        if all(each.kind is Kind.SHARED or (each.kind is Kind.ROWS and not each.owners) for each in others):
            for ref in pair.large.outputs:
                self._noise.add(ref.id)
                if self.values[ref.id].kind is Kind.SHARED:
                    self.values[ref.id] = mixed(pair.large, _ONE_DRAW)

    def _draws(self, op: Op) -> bool:
        return op.is_random and op.key[0] not in self.large.cudnn_seed_sites

    def _stacked_items(self, pair: Pair) -> Value | None:
        """A list with a tensor for each row becomes rows when it is stacked or concatenated, in order."""
        items = pair.large.arguments["tensors"] if pair.large.name in ("stack", "cat") else []
        owners = [self.row_of_item.get(ref.id) for ref in items]
        if not owners or owners != rows.each_position(rows.in_blocks(len(owners), self.sizes.large)):
            return None
        is_ragged = pair.large.name == "cat" or len(owners) > self.sizes.large or items[0].id in self._unbound
        return self.rows_value(pair.small.outputs[0], pair.large.outputs[0], is_ragged=is_ragged)

    def _note_items(self, pair: Pair) -> None:
        """`list(tensor)` turns rows into such a list."""
        if pair.large.name == "unbind":
            value = pair.inputs[0].value
            is_plain = value.kind is Kind.ROWS and not (value.is_positional or value.denominators)
            if is_plain and value.owners and value.axis == pair.large.arguments["dim"]:
                ids = [ref.id for ref in pair.large.outputs]
                self.row_of_item.update(zip(ids, rows.each_position(value.owners), strict=True))
                self._unbound.update(ids if value.is_ragged else ())

    def _note_export(self, pair: Pair) -> None:
        self.exports.append(pair)
        value, result, site = pair.inputs[0].value, pair.large.result, pair.large.key[0]
        is_draw = pair.inputs[0].ref.id in self._noise and value.kind in (Kind.MIXED, Kind.ROWS)
        if is_draw and not pair.large.is_returned:
            self.exported_draw = Reason(f"a random value leaves torch at {site}, and may apply to all rows")
        if isinstance(result, bool):
            is_by_rows = pair.large.name == "equal" and all(e.value.kind is not Kind.MIXED for e in pair.inputs)
            if not is_by_rows and result not in same_in_parts(pair.inputs[0]):
                self.branch = Reason(f"the step branches on a statistic of the whole batch at {site}", False)
        elif value.kind is Kind.MIXED and _may_tell_of_pairs(pair):
            self.branch = self.branch or Reason(f"a statistic of the whole batch leaves torch at {site}", False)

    def _note_length(self, pair: Pair) -> None:
        """Python can read a tensor's length unseen, as a loss does that returns early when it finds no pairs."""
        op = pair.large
        if pair.axis() is not None:
            self.mixed_counts += filter(None, [self.values[op.outputs[0].id].reason])
        if _has_mixed_length(pair) and not op.key[0].is_harmless:
            text = f"the length of what `{op.name}` gives at {op.key[0]} depends on several rows at once"
            self.branch = self.branch or Reason(text, False)

    def _written(self, pair: Pair) -> Value:
        own, *views = (each.value for each in pair.inputs)
        if {own.kind, *(each.kind for each in views)} <= {Kind.SHARED, Kind.UNINITIALIZED} and pair.axis() is None:
            return SHARED
        base = own if own.kind is Kind.ROWS and own.owners else self.rows_value(*pair.outputs[0])
        are_rows = all(each.kind is Kind.ROWS and not each.denominators for each in views)
        if base.kind is Kind.ROWS and are_rows and not own.denominators and _are_in_place(pair, base):
            return replace(base, is_positional=any(each.is_positional for each in (own, *views)))
        return mixed(pair.large, "puts rows in other places than their own", is_certain=False)

    def _made(self, pair: Pair) -> Value | list[Value]:
        """For an operator none of whose inputs depends on the rows."""
        op, name = pair.large, pair.large.name
        if name in operators.UNINITIALIZED:
            return Value(Kind.UNINITIALIZED)
        has_exported = any(not isinstance(each.large.result, bool) for each in self.exports)
        if not op.outputs:
            return SHARED
        if pair.axis() is not None:
            value = self.rows_value(*pair.outputs[0], is_positional=name == "arange")
            value = replace(
                value,
                is_arange=name == "arange"
                and not op.arguments.get("start")
                and op.arguments["end"] == op.outputs[0].shape[0],
            )
            if name in ("arange", "repeat") or (name == "lift_fresh" and not has_exported):
                return value
            is_uniform = name in operators.FACTORIES or name in ("expand", "copy", "fill")
            is_independent = name in operators.RANDOM_FACTORIES or name in ("bernoulli", "normal", "native_dropout")
            if (is_uniform or is_independent) and value.kind is Kind.ROWS and not pair.changed_numbers():
                return replace(value, owners=None)
            return mixed(op, "gives each row a value that depends on the other rows, or on its place among them")
        small, large = pair.made_numbers()
        if self._draws(op):
            return mixed(op, _ONE_DRAW)
        if name == "lift_fresh" and has_exported and large is None:
            return mixed(op, "may bring back what the step worked out from the batch outside torch", is_certain=False)
        if small != large and len(large or ()) == 1 and not pair.inputs and pair.sizes.grows(small[0], large[0]):
            return Value(Kind.SUM)
        has_other_numbers = small != large if op.fingerprint is None else pair.small.fingerprint != op.fingerprint
        if has_other_numbers or any(pair.axis(index) is not None for index in range(len(op.outputs))):
            return mixed(op, "depends on the number of rows")
        is_zero = "zero" in name or (not pair.inputs and bool(large) and not any(large))
        return Value(Kind.SHARED, is_zero=is_zero)

    def fills_a_mask(self, ops: Iterable[Op]) -> bool:
        """Whether rows go to a mask's places in order, as images go to their tokens. Other rows may have more."""
        for op in (each for each in ops if each.name in ("masked_scatter", "index_put", "_index_put_impl")):
            _, *indices, source = (ref for _, ref in op.inputs())
            value, has_mask = self.values.get(source.id, SHARED), any(ref.dtype == torch.bool for ref in indices)
            is_put_back = value.is_ragged and op.name != "masked_scatter"  # as in `y[mask] = f(x[mask])`
            if has_mask and value.kind is Kind.ROWS and not is_put_back:
                return True
        return False

    def caught_error(self) -> Reason | None:
        """A statistic of a few rows may be refused, as a singular covariance is, where that of all rows is not."""
        for identity, site in self.large.raised_on.items():
            if self.values.get(identity, SHARED).kind not in (Kind.SHARED, Kind.ROWS):
                return Reason(f"the step catches an error that a statistic of the batch raises at {site}", False)
        return None

    def reappearing_export(self) -> Reason | None:
        """A size taken from the batch's values, such as its longest row, differs from one micro-batch to another."""
        for pair in self.exports:
            number, kind = pair.large.result, pair.inputs[0].value.kind
            if type(number) is int and number == pair.small.result and kind is not Kind.SUM:
                later = self.large.ops[next(i for i, op in enumerate(self.large.ops) if op is pair.large) :]
                if any(
                    op.name in ("slice", "arange") and op.arguments.get("end") in (number, number + 1) for op in later
                ):
                    return Reason(f"a size is taken from the whole batch's values at {pair.large.key[0]}", False)
        return None


def _may_tell_of_pairs(export: Pair) -> bool:
    """A list, an array or a count may, unless it only counts the rows, as the index of a batch's last graph does."""
    small, large = export.small.result, export.large.result
    if isinstance(large, float):  # others, such as a perplexity, are mostly logged
        return large.is_integer()
    if type(small) is type(large) is int:
        return large - small != export.sizes.large - export.sizes.small
    return large is not None


def _has_mixed_length(pair: Pair) -> bool:
    """Whether the whole batch's result may be longer or shorter than its micro-batches' results together."""
    name, live = pair.large.name, [each for each in pair.inputs if each.value.kind is not Kind.SHARED]
    if "unique" in name:
        return bool(live)
    masks = (each for each in live if each.name in ("indices", "mask") and each.ref.dtype == torch.bool)
    counts = (each for each in live if each.name == "repeats" or name == "nonzero")
    return any(each.value.kind is not Kind.ROWS for each in (*masks, *counts))


def _are_in_place(pair: Pair, base: Value) -> bool:
    """Whether the views that span the row axis have their rows where the tensor has them."""
    length = pair.large.outputs[0].shape[base.axis]
    spanning = (each.value for each in pair.inputs[1:] if each.ref.shape[each.value.axis] == length)
    return all(each.owners in (None, base.owners) for each in spanning)


def _overwrites(op: Op) -> bool:
    """Whether the operator fills its first argument without reading it."""
    if op.name in ("bernoulli", "normal"):  # they may also take their distribution from it
        return "self" in op.arguments and ("p" in op.arguments or "mean" in op.arguments)
    return op.name in operators.OVERWRITES
