"""How rows differ in what is not a tensor: NumPy's arrays, numbers and strings."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path, children, is_array, is_sequence, leaves, node_at, select_rows


def differing_rows(batch: Batch) -> dict[Path, tuple[int, int] | None]:
    """For each such value that the rows have: two rows in which it differs, or None if it is the same in all."""
    first, *others = batch.complete_rows()
    values = dict(_values_of(batch, first))
    found: dict[Path, tuple[int, int] | None] = dict.fromkeys(values)
    for row in others:
        if all(found.values()):
            break
        own = dict(_values_of(batch, row))
        for path in [path for path, rows in found.items() if not (rows or _are_equal(values[path], own.get(path)))]:
            found[path] = first, row
    return found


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
