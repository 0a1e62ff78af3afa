"""Where the rows are in a step's arguments, and how some of them are taken."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from autobatch.data import containers
from autobatch.data.ragged import Counts
from autobatch.data.structure import (
    Path,
    attribute_of,
    children,
    is_array,
    is_sequence,
    leaves,
    node_at,
    once_for_each_array,
    rebuild,
    select_rows,
)

_MOST_FIELDS = 16  # a longer list holds samples
_MOST_SAMPLED = 64
# Which paths have rows, and on which axis.
Axes = dict[Path, int]
# The path, the number and the length of an axis of length 0 or 1. It may be broadcast, and shows no order.
ShortAxis = tuple[Path, int, int]


@dataclass(frozen=True)
class Layout:
    """Where the rows are in `(batch, args, kwargs)`."""

    axes: Axes
    ragged: dict[Path, Counts] = field(default_factory=dict)  # those of them with any number of items for each row

    def rows(self, inputs: Any) -> int | None:
        """None if these inputs do not have this layout."""
        try:
            plain = ((path, axis) for path, axis in self.axes.items() if path not in self.ragged)
            (rows,) = {axis_lengths(node_at(inputs, path))[axis] for path, axis in plain}
            is_intact = all(containers.can_take_rows(node_at(inputs, path)) for path in self.axes)
            return rows if is_intact and all(self.items_by_row(inputs, rows).values()) else None
        except (LookupError, TypeError, ValueError):
            return None

    def is_rectangular(self, inputs: Any) -> bool:
        """Whether all rows have the same shapes."""
        return not self.ragged and all(is_array(node_at(inputs, path)) for path in self.axes)

    def holds_rows(self, path: Path) -> bool:
        """Whether this entry is split, or lies inside one that is."""
        return any(path[:depth] in self.axes for depth in range(len(path) + 1))

    def splits_only_some(self, inputs: Any, items: Path) -> bool:
        """Whether the entry at `items` is a list, of which some items are split and others left whole."""
        split = {path[len(items)] for path in self.axes if path[: len(items)] == items != path}
        return bool(split) and len(split) < len(node_at(inputs, items))

    def row_numbers_left_whole(self, inputs: Any, rows: int) -> Path | None:
        """An entry that seems to name rows by their number, as a graph's edges and YOLO's `batch_idx` do."""
        whole = (each for path, entry in self._left_whole(inputs) for each in leaves(entry, path))
        return next((path for path, leaf in whole if _has_row_numbers(leaf, rows)), None)

    def structures_left_whole(self, inputs: Any) -> dict[Path, object]:
        return {path: structure_of(entry) for path, entry in self._left_whole(inputs)}

    def short_axes(self, inputs: Any) -> set[ShortAxis]:
        """In a list of samples, only those that are short in every sample."""
        found: set[ShortAxis] = set()
        for path, entry in (*self._left_whole(inputs), *((path, node_at(inputs, path)) for path in self.axes)):
            samples = entry if path in self.axes and is_sequence(entry) else [entry]
            found |= set.intersection(*(_short_axes_in(each, path) for each in samples))
        return found

    def items_by_row(self, inputs: Any, rows: int) -> dict[Path, list[int]]:
        return {path: each.of(inputs, rows, len(node_at(inputs, path))) or [] for path, each in self.ragged.items()}

    def take(self, inputs: Any, rows: slice | list[int], row_count: int) -> Any:
        """The inputs with only these of their rows. A slice of a tensor is a view."""
        counts = {path: tuple(each) for path, each in self.items_by_row(inputs, row_count).items()}
        take = once_for_each_array(partial(_take_rows, rows))
        return self._replaced(inputs, lambda node, path: take(node, self.axes[path], counts.get(path)), ())

    def _replaced(self, node: Any, replace: Callable[[Any, Path], Any], path: Path) -> Any:
        if path in self.axes:
            return replace(node, path)
        if path not in self._containers or (entries := children(node)) is None:
            return node
        return rebuild(node, {key: self._replaced(child, replace, (*path, key)) for key, child in entries.items()})

    def _left_whole(self, node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        if path in self._containers:
            for key, child in (children(node) or {}).items():
                yield from self._left_whole(child, (*path, key))
        elif path not in self.axes:
            yield path, node

    @cached_property
    def _containers(self) -> set[Path]:
        """Those that lead to a split entry."""
        return {path[:depth] for path in self.axes for depth in range(len(path))}


def short_axes_of(path: Path, shape: Iterable[int]) -> set[ShortAxis]:
    return {(path, axis, length) for axis, length in enumerate(shape) if length <= 1}


def _short_axes_in(entry: Any, root: Path) -> set[ShortAxis]:
    found: set[ShortAxis] = set()
    for path, leaf in leaves(entry, root, skips_samples=True):
        for index, array in enumerate([leaf] if is_array(leaf) else containers.tensors_inside(leaf)):
            found |= short_axes_of((*path, index), axis_lengths(array))
    return found


def _has_row_numbers(leaf: Any, rows: int) -> bool:
    """Whether a column has only whole numbers up to `rows`, and reaches the later rows, as a mask's ones do not."""
    if not (isinstance(leaf, Tensor) and len(axis_lengths(leaf)) in (1, 2) and len(leaf) > 1):
        return False
    if leaf.is_complex() or leaf.is_quantized or leaf.is_meta:
        return False
    last = leaf.detach()[(slice(-_MOST_SAMPLED, None),) * leaf.ndim].cpu().double()
    is_row_number = (last % 1 == 0) & (last >= 0) & (last <= rows)
    return bool((is_row_number.all(0) & (last >= rows / 2).any(0)).any())


def _take_rows(rows: slice | list[int], node: Any, axis: int, items_by_row: tuple[int, ...] | None) -> Any:
    if items_by_row is not None:
        starts = list(accumulate(items_by_row, initial=0))
        if isinstance(rows, slice):
            rows = slice(starts[rows.start], starts[rows.stop])
        else:
            rows = [item for row in rows for item in range(starts[row], starts[row + 1])]
    if is_array(node) or is_sequence(node):
        return select_rows(node, rows, axis)
    return containers.take_rows(node, rows)


def likeliest_rows(batch: Any) -> int | None:
    """A quick guess, for display: the length of the first array, or of the list that holds samples."""
    if type(batch) is Tensor:
        return len(batch) if batch.ndim else None
    is_fields = type(batch) in (tuple, dict) or not is_sequence(batch) or (len(batch) == 2 and is_array(batch[0]))
    if is_fields and (entries := children(batch)) is not None:
        return next(filter(None, map(likeliest_rows, entries.values())), None)
    return next(iter(axis_lengths(batch)), None) or (likeliest_rows(tuple(batch)) if is_sequence(batch) else None)


def structure_of(node: Any) -> object:
    """What two batches have in common if the same layouts apply to both."""
    if is_array(node):
        return node.ndim, str(node.dtype)
    if is_sequence(node) and _is_uniform(node):
        return list, structure_of(node[0])
    if (entries := children(node)) is None:
        return type(node)
    return tuple((key, structure_of(child)) for key, child in entries.items())


def fields_of(node: Any) -> dict[Any, Any] | None:
    """The entries of a container, unless it is a list so long that it must hold samples."""
    return None if is_sequence(node) and len(node) > _MOST_FIELDS else children(node)


def axis_lengths(node: Any) -> tuple[int, ...]:
    """The lengths of the axes along which this entry could be split."""
    if is_array(node):
        is_dense = not isinstance(node, Tensor) or (node.layout == torch.strided and not node.is_nested)
        return tuple(node.shape) if is_dense else ()
    if is_sequence(node):
        return (len(node),) if _is_uniform(node) else ()
    return () if (rows := containers.rows_in(node)) is None else (rows,)


def _is_uniform(items: Any) -> bool:
    kinds = {_kind_of(item) for item in items[:_MOST_FIELDS] if type(item) not in (type(None), int)}
    return len(kinds) <= 1 and len(items) > 0


def _kind_of(item: Any) -> object:
    if isinstance(item, str | bytes):  # the dtype of NumPy's says how long it is
        return type(item)
    return type(item), attribute_of(item, "ndim"), str(attribute_of(item, "dtype"))
