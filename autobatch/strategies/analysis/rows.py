"""Which row each position along an axis belongs to, followed through reshapes, slices and indexing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

# Stretches of an axis, as (row, length). Tokens flattened row by row are [(0, T), (1, T)]; time-first ones alternate.
Owners = tuple[tuple[int, int], ...]


def in_blocks(length: int, rows: int) -> Owners:
    return merged((row, length // rows) for row in range(rows))


def merged(stretches: Iterable[tuple[int, int]]) -> Owners:
    groups = groupby((each for each in stretches if each[1]), key=lambda each: each[0])
    return tuple((row, sum(length for _, length in group)) for row, group in groups)


def each_position(owners: Owners) -> list[int]:
    return [row for row, length in owners for _ in range(length)]


def reshaped(owners: Owners, shape: Sequence[int], axis: int, new_shape: Sequence[int], new_axis: int) -> Owners | None:
    """None if the reshape spreads a row's elements over positions of other rows."""
    outer, new_outer = math.prod(shape[:axis]), math.prod(new_shape[:new_axis])
    inner, new_inner = math.prod(shape[axis + 1 :]), math.prod(new_shape[new_axis + 1 :])
    if not (outer and inner and owners):
        return ()
    shared = math.gcd(outer, new_outer)
    elements = merged([(row, length * inner) for row, length in owners] * (outer // shared))
    periods = new_outer // shared
    period = elements[: len(elements) // periods]
    if period * periods != elements or any(length % new_inner for _, length in period):
        return None
    return tuple((row, length // new_inner) for row, length in period)


def lies_within(new_shape: Sequence[int], new_axis: int, shape: Sequence[int], axis: int) -> bool:
    """Whether a reshape's new axis is the old one or a part of it, with nothing of another axis merged in."""
    sides = (new_shape[:new_axis], shape[:axis]), (new_shape[new_axis + 1 :], shape[axis + 1 :])
    return all(math.prod(new) % (math.prod(old) or 1) == 0 for new, old in sides)


def sliced(owners: Owners, start: int, stop: int, step: int, rows: int) -> Owners | None:
    """None unless the slice takes as much from every row, as taking back half of a concatenation does."""
    taken = merged((row, 1) for row in each_position(owners)[start:stop:step])
    amounts: Counter[int] = Counter()
    for row, length in taken:
        amounts[row] += length
    return taken if len(amounts) == rows and len(set(amounts.values())) == 1 else None
