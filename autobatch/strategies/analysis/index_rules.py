"""How rows go through indexing. Along the row axis it keeps them apart only if each index points into its own row."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from autobatch.strategies.analysis import rows
from autobatch.strategies.analysis.pair import Input, Pair
from autobatch.strategies.analysis.records import Ref
from autobatch.strategies.analysis.values import Kind, Value, mixed

_READS = ("index", "index_select", "gather", "masked_select", "nonzero")
_WRITES = ("index_put", "_index_put_impl", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce")


def follow_index(pair: Pair, live: list[Input]) -> Value | None:
    """None unless the operator indexes in a way that the rules for a `dim` do not cover."""
    op = pair.large
    if op.name == "masked_scatter":
        return _scattered_by_mask(pair)
    if op.name not in _READS + _WRITES:
        return None
    source, axis = pair.inputs[0], pair.axis()
    indices = _indices_by_axis(pair)
    pointer = indices.get(source.value.axis) if source.value.kind is Kind.ROWS else None
    row_indices = [
        each for each in {id(each): each for each in indices.values()}.values() if each.value.kind is Kind.ROWS
    ]
    is_lookup = op.name in _READS and bool(row_indices) and (op.name != "gather" or source.value.kind is not Kind.ROWS)
    if pointer is None and "dim" in op.arguments and not is_lookup:
        return None
    if op.name == "gather" and pointer is None and row_indices[0].value.axis not in indices:
        return mixed(op, "gives each row its own part of something shared")
    if axis is None:
        return mixed(op, "gathers rows into shared places, or selects nothing in these rows", is_certain=False)
    others = [each for each in live if each is not source and each not in row_indices]  # the values to write
    is_positional = any(each.value.is_positional for each in live if each is not pointer)
    if pointer is None:  # a lookup in a shared table, or indexing along other axes
        if row_indices and (op.name in _WRITES or source.value.kind is Kind.ROWS):
            return mixed(op, "pairs rows with each other")
        if (
            any(each.ref.dtype == torch.bool for each in row_indices)
            or len({e.value.owners for e in live} - {None}) > 1
        ):
            return mixed(op, "combines positions of different rows")
        return replace(live[0].value, axis=axis, is_positional=is_positional, is_arange=False)
    if pointer.value.kind is not Kind.ROWS:
        return mixed(op, "takes rows by their place in the batch")
    owners = pair.owners_of(source)
    if (chosen := _chosen(pair, source, pointer, indices)) is None:
        return mixed(op, "lets one row take from another")
    is_mask = pointer.ref.dtype == torch.bool or op.name == "nonzero"
    if any(each.value.owners not in (None, chosen) for each in (*others, *row_indices) if each is not pointer):
        return mixed(op, "combines positions of different rows")
    return Value(
        Kind.ROWS,
        axis,
        owners if op.name in _WRITES else chosen,
        is_positional=is_positional or op.name == "nonzero" or (is_mask and pointer.value.is_positional),
        is_ragged=source.value.is_ragged if op.name in _WRITES else is_mask or pointer.value.is_ragged,
    )


def _scattered_by_mask(pair: Pair) -> Value:
    """The source's elements fill the mask's places in order, so each row must bring as many as it has places."""
    target, mask, source = pair.inputs
    contents = pair.contents.get(mask.ref.id)
    is_plain = all(e.value.kind is Kind.ROWS and not (e.value.axis or e.value.is_positional) for e in pair.inputs)
    if is_plain and contents is not None and pair.owners_of(mask) == pair.owners_of(target):
        places = contents.expand(target.ref.shape).reshape(len(contents), -1).sum(1).tolist()
        wanted = rows.merged(zip(rows.each_position(pair.owners_of(target)), places, strict=True))
        if wanted == rows.merged((row, n * math.prod(source.ref.shape[1:])) for row, n in pair.owners_of(source)):
            return replace(target.value, is_arange=False)
    return mixed(pair.large, "lets one row take from another")


def _indices_by_axis(pair: Pair) -> dict[int, Input]:
    """For each axis of the first argument that is indexed, the index. A mask may span several."""
    op, ndim = pair.large, len(pair.inputs[0].ref.shape)
    if op.name in ("nonzero", "masked_select"):
        return dict.fromkeys(range(ndim), pair.inputs[-1])
    given = iter(each for each in pair.inputs if each.name in ("index", "indices"))
    if "dim" in op.arguments:
        return {op.arguments["dim"] % max(ndim, 1): next(given)}
    by_axis: dict[int, Input] = {}
    axis = 0
    for index in op.arguments["indices"]:
        span = len(index.shape) if isinstance(index, Ref) and index.dtype == torch.bool else 1
        by_axis |= dict.fromkeys(range(axis, axis + span), next(given)) if index is not None else {}
        axis += span
    return by_axis


def _chosen(pair: Pair, source: Input, pointer: Input, indices: dict[int, Input]) -> rows.Owners | None:
    """The owners of the selected positions, or None if an index points into another row."""
    own, contents = pair.owners_of(pointer), pair.contents.get(pointer.ref.id)
    if pointer.value.is_arange and own == pair.owners_of(source):
        return own
    if contents is None:
        return None
    shape = [-1 if axis == pointer.value.axis else 1 for axis in range(contents.ndim)]
    owner_of_index: Tensor = torch.tensor(rows.each_position(own), device="cpu").view(shape).expand(contents.shape)
    if pointer.ref.dtype == torch.bool or pair.large.name == "nonzero":
        first_axis = min(axis for axis, each in indices.items() if each is pointer)
        is_aligned = pointer.value.axis + first_axis == source.value.axis and source.value.owners in (None, own)
        return rows.merged((row, 1) for row in owner_of_index[contents != 0].tolist()) if is_aligned else None
    owner_of_source = torch.tensor(rows.each_position(pair.owners_of(source)), device="cpu")
    is_within = bool(((contents >= -len(owner_of_source)) & (contents < len(owner_of_source))).all())
    return (
        own if pointer.value.is_positional and is_within and owner_of_source[contents].equal(owner_of_index) else None
    )
