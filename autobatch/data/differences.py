"""How rows differ in what Python may count: NumPy's arrays, numbers, strings, and tensors that may hold labels."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path, children, is_array, is_sequence, leaves, node_at, select_rows

_MOST_FLOATS = 1024  # in a row of labels. In anything larger, nearly any two rows differ.


def differing_rows(batch: Batch, tensors: Container[Path]) -> dict[Path, tuple[int, int] | None]:
    """For these tensors and each other value: two rows in which it differs, or None if it is the same in all."""
    first, *others = batch.complete_rows()
    values = dict(_values_of(batch, first))
    found: dict[Path, tuple[int, int] | None] = dict.fromkeys(values)
    for row in others:
        if all(found.values()):
            break
        own = dict(_values_of(batch, row))
        for path in [path for path, rows in found.items() if not (rows or _are_equal(values[path], own.get(path)))]:
            found[path] = first, row
    return found | dict(_differing_in_tensors(batch, tensors, first, others))


def _differing_in_tensors(
    batch: Batch, paths: Container[Path], first: int, others: list[int]
) -> Iterator[tuple[Path, tuple[int, int] | None]]:
    if batch.layout is None:
        return
    for path, axis in (each for each in batch.layout.axes.items() if each[0] in paths):
        node = node_at(batch.inputs, path)
        is_plain = type(node) is Tensor and node.layout == torch.strided and path not in batch.layout.ragged
        if not (is_plain and node.numel()) or node.shape[axis] % batch.rows:
            continue
        if not node.is_floating_point() or node.numel() <= _MOST_FLOATS * batch.rows:
            by_row = node.movedim(axis, 0).reshape(batch.rows, -1)
            differs = (by_row != by_row[first]).any(1).tolist()
            yield path, next(((first, row) for row in others if differs[row]), None)


def _values_of(batch: Batch, row: int) -> Iterator[tuple[Path, Any]]:
    for path, axis in batch.layout.axes.items() if batch.layout else ():
        if is_sequence(node := node_at(batch.inputs, path)):
            found = list(leaves(node[row], path))
            yield from (each for each in found if not isinstance(each[1], Tensor))
            if children(node[row]) is not None:  # another row may have entries that this one lacks
                yield (*path, ...), [inner for inner, _ in found]
        elif is_array(node) and not isinstance(node, Tensor):
            yield path, select_rows(node, [row], axis)


def _are_equal(one: Any, other: Any) -> bool:
    """Objects of other classes may compare in any way, so they count as different."""
    if is_array(one):
        return bool(sys.modules["numpy"].array_equal(one, other))
    return one is other or (isinstance(one, str | bytes | int | float | list) and repr(one) == repr(other))
