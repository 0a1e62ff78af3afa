"""The ways in which a step's arguments might hold rows. The analysis finds out which one is right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from torch import Tensor

from autobatch.data.layouts import Axes, Layout, axis_lengths, fields_of, structure_of
from autobatch.data.ragged import possible_counts
from autobatch.data.structure import Path, is_sequence, leaves

_MOST_COMBINATIONS, _MOST_RAGGED = 256, 6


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
    entries = fields_of(node)
    if entries is None:
        for axis, length in enumerate(axis_lengths(node)[:3]):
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
    for length in axis_lengths(node):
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
        if isinstance(leaf, Tensor) and axis_lengths(leaf) and len(leaf)
        # There may be as many images as rows by chance.
        if not any(path[: len(each)] == each for each in first_axis)
        or (path in first_axis and leaf.is_floating_point())
    }
    options = {path: counts for path, counts in options.items() if counts}
    for choice in islice(product(*options.values()), _MOST_RAGGED) if options and first_axis else ():
        yield Layout(layout.axes | dict.fromkeys(options, 0), dict(zip(options, choice, strict=True)))


def _layouts(inputs: Any, rows: int) -> list[Layout]:
    options = _combined([_options(inputs[0], rows, (0,)), *_options_of_fields(inputs[1:], rows)])
    return [Layout(axes) for axes in options if any(path[0] == 0 for path in axes)]


def _options_of_fields(others: Any, rows: int) -> list[list[Axes]]:
    args, kwargs = others
    given = [((1, index), value) for index, value in enumerate(args)] + [((2, key), kwargs[key]) for key in kwargs]
    return [_options(value, rows, path) for path, value in given]


def _options(node: Any, rows: int, path: Path) -> list[Axes]:
    whole: list[Axes] = [{path: axis} for axis, length in enumerate(axis_lengths(node)) if length == rows]
    entries = fields_of(node)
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


def _rows_of_items(node: Any) -> int | None:
    """The length of a list's tensors, if they all have the same."""
    if not (is_sequence(node) and all(isinstance(each, Tensor) and axis_lengths(each) for each in node)):
        return None
    lengths = set(map(len, node))
    return lengths.pop() if len(lengths) == 1 else None
