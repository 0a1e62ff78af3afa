"""The ways in which a step's arguments might hold rows. The analysis finds out which one is right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, islice, product
from typing import Any

import torch
from torch import Tensor

from autobatch.data import containers
from autobatch.data.ragged import Counts, possible_counts
from autobatch.data.structure import (
    Path,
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
_MOST_COMBINATIONS, _MOST_RAGGED, _MOST_SAMPLED = 256, 6, 64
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
            (rows,) = {_lengths(node_at(inputs, path))[axis] for path, axis in plain}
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
            found |= short_axes_of((*path, index), _lengths(array))
    return found


def _has_row_numbers(leaf: Any, rows: int) -> bool:
    """Whether a column has only whole numbers up to `rows`, and reaches the later rows, as a mask's ones do not."""
    if not (isinstance(leaf, Tensor) and len(_lengths(leaf)) in (1, 2) and len(leaf) > 1):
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


def candidates(inputs: Any) -> Iterator[Layout]:
    """The likeliest first: the length that most entries of the batch begin with, taken wherever it occurs."""
    scores, _ = _scores(inputs[0])
    by_length = [_layouts(inputs, rows) for rows in sorted(scores, key=lambda rows: -scores[rows]) if rows > 1]
    for rank in range(max(map(len, by_length), default=0) + len(by_length)):  # in turn, so that no length is starved
        for index, layouts in enumerate(by_length[: rank + 1]):
            for layout in layouts[rank - index : rank - index + 1]:
                yield layout
                yield from with_ragged_entries(inputs, layout) if rank == index < 2 else ()


def _scores(node: Any) -> tuple[dict[int, float], int]:
    """How likely each length is to be that of the rows, and how many arrays and long lists there are."""
    scores: dict[int, float] = defaultdict(float)
    entries = None if is_sequence(node) and len(node) > _MOST_FIELDS else children(node)
    if entries is None:
        for axis, length in enumerate(_lengths(node)[:3]):
            scores[length] += 1 / 4**axis
        # The default collate function turns each sample's list of tokens into one tensor for each position.
        if (rows := _rows_of_items(node)) and node[0].ndim == 1:
            scores[rows] += 0.75
        return scores, int(bool(scores))
    count = 0
    for of_child, in_child in map(_scores, entries.values()):
        count += in_child
        for length, score in of_child.items():
            scores[length] += score
    for length in _lengths(node):
        # Items of one form are views or samples. Views are likelier if most of their arrays begin with one length.
        are_alike = len(set(map(structure_of, entries.values()))) == 1
        scores[length] = max(scores[length], 0.5, 0.5 * count * are_alike)
    return scores, count


def with_ragged_entries(inputs: Any, layout: Layout) -> Iterator[Layout]:
    """The layout, with the tensors of the batch that do not begin with the rows shared out among the rows."""
    rows, first_axis = layout.rows(inputs) or 1, [path for path, axis in layout.axes.items() if axis == 0]
    options = {
        path: possible_counts(inputs, first_axis, rows, len(leaf))
        for path, leaf in leaves(inputs[0], (0,), skips_samples=True)
        if isinstance(leaf, Tensor) and _lengths(leaf) and len(leaf)
        # There may be as many images as rows by chance.
        if not any(path[: len(each)] == each for each in first_axis)
        or (path in first_axis and leaf.is_floating_point())
    }
    options = {path: counts for path, counts in options.items() if counts}
    for choice in islice(product(*options.values()), _MOST_RAGGED) if options and first_axis else ():
        yield Layout(layout.axes | dict.fromkeys(options, 0), dict(zip(options, choice, strict=True)))


def likeliest_rows(batch: Any) -> int | None:
    """A quick guess, for display: the length of the first array, or of the list that holds samples."""
    if type(batch) is Tensor:
        return len(batch) if batch.ndim else None
    is_fields = type(batch) in (tuple, dict) or not is_sequence(batch) or (len(batch) == 2 and is_array(batch[0]))
    if is_fields and (entries := children(batch)) is not None:
        return next(filter(None, map(likeliest_rows, entries.values())), None)
    return next(iter(_lengths(batch)), None) or (likeliest_rows(tuple(batch)) if is_sequence(batch) else None)


def structure_of(node: Any) -> object:
    """What two batches have in common if the same layouts apply to both."""
    if is_array(node):
        return node.ndim, str(node.dtype)
    if is_sequence(node) and _is_uniform(node):
        return list, structure_of(node[0])
    if (entries := children(node)) is None:
        return type(node)
    return tuple((key, structure_of(child)) for key, child in entries.items())


def _layouts(inputs: Any, rows: int) -> list[Layout]:
    options = _combined([_options(inputs[0], rows, (0,)), *_options_of_fields(inputs[1:], rows)])
    return [Layout(axes) for axes in options if any(path[0] == 0 for path in axes)]


def _options_of_fields(others: Any, rows: int) -> list[list[Axes]]:
    args, kwargs = others
    given = [((1, index), value) for index, value in enumerate(args)] + [((2, key), kwargs[key]) for key in kwargs]
    return [_options(value, rows, path) for path, value in given]


def _options(node: Any, rows: int, path: Path) -> list[Axes]:
    whole: list[Axes] = [{path: axis} for axis, length in enumerate(_lengths(node)) if length == rows]
    entries = None if is_sequence(node) and len(node) > _MOST_FIELDS else children(node)
    if not entries:
        each_item: list[Axes] = [{(*path, i): 0 for i in range(len(node))}] if _rows_of_items(node) == rows else []
        return [*whole, *each_item, {}]
    fields = _combined([_options(child, rows, (*path, key)) for key, child in entries.items()])
    # A pair of a default collate function has two rows too, when the batch has.
    return fields[:1] + whole + fields[1:] if len(fields[0]) == len(entries) == 2 else whole + fields


def _combined(options: list[list[Axes]]) -> list[Axes]:
    """Each choice of one option for every entry. Those that treat the entries alike come first."""
    alike = [tuple(min(rank, max(len(each) - 2, 0)) for each in options) for rank in range(3)]
    others = sorted(islice(product(*(range(len(each)) for each in options)), _MOST_COMBINATIONS), key=sum)
    choices = dict.fromkeys([*alike, *others])
    return [{k: v for each, i in zip(options, choice, strict=True) for k, v in each[i].items()} for choice in choices]


def _lengths(node: Any) -> tuple[int, ...]:
    """The lengths of the axes along which this entry could be split."""
    if is_array(node):
        is_dense = not isinstance(node, Tensor) or (node.layout == torch.strided and not node.is_nested)
        return tuple(node.shape) if is_dense else ()
    if is_sequence(node):
        return (len(node),) if _is_uniform(node) else ()
    return () if (rows := containers.rows_in(node)) is None else (rows,)


def _rows_of_items(node: Any) -> int | None:
    """The length of a list's tensors, if they all have the same."""
    if not (is_sequence(node) and all(isinstance(each, Tensor) and _lengths(each) for each in node)):
        return None
    lengths = set(map(len, node))
    return lengths.pop() if len(lengths) == 1 else None


def _is_uniform(items: Any) -> bool:
    kinds = {(type(each), getattr(each, "ndim", 0), str(getattr(each, "dtype", ""))) for each in items[:_MOST_FIELDS]}
    return len({kind for kind in kinds if kind[0] not in (type(None), int)}) <= 1 and len(items) > 0
