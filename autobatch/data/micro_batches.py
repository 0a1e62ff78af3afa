"""Splitting a batch into micro-batches, by its layout or with the user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from autobatch.data.costliest import cost_of, extents_of
from autobatch.data.layouts import Layout, likeliest_rows
from autobatch.data.padding import lengths_of, trimmed
from autobatch.data.structure import Path, is_sequence, leaves, node_at
from autobatch.errors import InvalidArgumentError

Split = Callable[[Any, int], Iterable[Any]]
_PLAIN = (Tensor, str, int, float, list, type(None))


@dataclass
class Splitter:
    """The user's wishes for a step's micro-batches."""

    split: Split | None = None
    min_rows: Callable[[], int] = lambda: 1
    multiple_of: int = 1
    start: int | None = None
    _counted: list[tuple[Path, int]] = field(default_factory=list)  # the dimensions that were seen to hold the rows

    def __post_init__(self) -> None:
        if self.split is not None and not callable(self.split):
            raise InvalidArgumentError(f"split must be a function of (batch, micro_batch_size), not {self.split!r}.")

    def split_by_user(self, data: Any, micro_batch_size: int) -> list[Any]:
        parts = self.split(data, micro_batch_size) if self.split else ()
        if not isinstance(parts, Iterable):
            raise InvalidArgumentError(f"split must return the micro-batches, but it returned {type(parts).__name__}.")
        return list(parts)

    def count_rows(self, data: Any) -> int:
        """`split` is called to count only until a dimension has been seen to hold the count."""
        sizes = {(path, axis): size for path, shape in extents_of(data).items() for axis, size in enumerate(shape)}
        if len(counts := {sizes.get(key) for key in self._counted}) == 1 and None not in counts:
            return counts.pop() or 0
        rows = len(parts := self.split_by_user(data, 1))
        # A dimension that equals the count by chance stays in a single row, where the right one shrinks to 1.
        single = extents_of(parts[0]) if rows > 1 else {}
        self._counted = [
            (path, axis)
            for (path, axis), size in sizes.items()
            if size == rows and single.get(path, ())[axis:][:1] == (1,)
        ]
        return rows


@dataclass
class Batch:
    """A batch or a micro-batch, with the step's further arguments. Its rows are counted only when they are needed."""

    data: Any
    splitter: Splitter = field(default_factory=Splitter)
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    keyword: str | None = None  # by which `data` is passed, if not as the first argument
    layout: Layout | None = None  # with neither this nor a `split`, the batch counts as one row
    least_rows: int = 1  # in a micro-batch, for the step to work
    fitting_rows: int | None = None  # a micro-batch size that is forecast to fit
    is_grouped: bool = False  # whether micro-batches take rows of like length, and lose their padding
    # Run only because other ranks have more micro-batches. It must change nothing.
    is_padding: bool = False
    # For each optimizer, the updates that a failed attempt has already made from these rows.
    updates_made: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        found = list(leaves(self.data, skips_samples=True))
        self.tensors = [(path, leaf) for path, leaf in found if isinstance(leaf, Tensor)]
        self.objects = [(path, leaf) for path, leaf in found if not isinstance(leaf, _PLAIN)]
        self._counted: tuple[Layout, int | None] | None = None

    @property
    def inputs(self) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        return self.data, self.args, self.kwargs

    @cached_property
    def min_rows(self) -> int:
        return max(self.splitter.min_rows(), self.least_rows, self.splitter.multiple_of)

    @cached_property
    def rows(self) -> int:
        if self.splitter.split is not None:
            return self.splitter.count_rows(self.data)
        return (self.layout and self.rows_under(self.layout)) or 1

    def rows_under(self, layout: Layout) -> int | None:
        """None if the batch does not have this layout."""
        # The answer is kept, because checking a batch of graphs means collating it again.
        if self._counted is None or self._counted[0] is not layout:
            self._counted = layout, layout.rows(self.inputs)
        return self._counted[1]

    def rows_for_display(self) -> int | None:
        """Quicker than `rows`, and a guess until a layout is known. It never calls the user's `split`."""
        if self.layout is not None or (self.splitter.split and "rows" in vars(self)):
            return self.rows
        return None if self.splitter.split else likeliest_rows(self.data)

    @cached_property
    def cost(self) -> int:
        """Its number of elements."""
        return max(cost_of(extents_of(self.data)), 1)

    def with_layout(self, layout: Layout | None) -> Batch:
        return replace(self, layout=layout, least_rows=1, is_grouped=False)

    def use_layout(self, layout: Layout | None, least_rows: int) -> None:
        self.layout, self.least_rows = layout, least_rows
        for name in ("min_rows", *(["rows"] if self.splitter.split is None else [])):
            vars(self).pop(name, None)

    def holds_rows(self, path: Path) -> bool:
        return self.layout is not None and self.layout.holds_rows(path)

    def leaves_that_may_vary(self) -> list[Any]:
        """Those of the batch itself, and of further arguments that have rows."""
        return [leaf for path, leaf in leaves(self.inputs) if path[0] == 0 or self.holds_rows(path)]

    def row_of_item(self, path: Path) -> int | None:
        """For something inside a list with an item for each row: that item's row."""
        depths = (depth for depth in range(len(path)) if self.layout and path[:depth] in self.layout.axes)
        return next((path[depth] for depth in depths if is_sequence(node_at(self.inputs, path[:depth]))), None)

    def take(self, rows: slice | list[int]) -> Batch:
        data, args, kwargs = self.layout.take(self.inputs, rows, self.rows) if self.layout else self.inputs
        return replace(self, data=data, args=args, kwargs=kwargs)

    def complete_rows(self) -> Sequence[int]:
        """Those that have an item in every ragged entry, and so run all of the step's code. If none has, all."""
        counts = self.layout.items_by_row(self.inputs, self.rows).values() if self.layout else ()
        return [row for row, each in enumerate(zip(*counts, strict=True)) if all(each)] or range(self.rows)

    def copies_of(self, row: int, count: int) -> Batch:
        """The user's `split` cannot make copies, so there the first rows stand in for them."""
        return self.split(count, is_evened=False)[0] if self.splitter.split else self.take([row] * count)

    def halvings(self) -> list[int]:
        """The micro-batch sizes to choose from, falling. They are few, because each may cost a compilation."""
        unit, start = self.splitter.multiple_of, min(self.fitting_rows or self.splitter.start or self.rows, self.rows)
        smallest = -(-self.min_rows // unit)
        above = [size * unit for size in halvings(self.rows // unit, smallest) if size * unit >= 2 * start]
        falling = [self.rows, *above, *(size * unit for size in halvings(max(start // unit, smallest), smallest))]
        largest = {max(self.sizes(size)): size for size in reversed(falling) if 0 < size <= self.rows}
        return [largest[rows] for rows in sorted(largest, reverse=True)] or [self.rows]

    def sizes(self, micro_batch_size: int) -> list[int]:
        """The rows of each micro-batch. Rows beyond a multiple of `multiple_of` go to the last."""
        if micro_batch_size >= self.rows:
            return [self.rows]
        unit = self.splitter.multiple_of
        if self.splitter.split is None:
            size, smallest = (-(-rows // unit) * unit for rows in (micro_batch_size, self.min_rows))
            sizes = micro_batch_sizes(self.rows - self.rows % unit, size, smallest)
            sizes[-1] += self.rows % unit
            return sizes
        # The user's function cannot even out a short remainder, so look for a size nearby that leaves none.
        nearby = (*range(micro_batch_size, self.min_rows - 1, -1), *range(micro_batch_size + 1, self.rows + 1))
        fitting = (size for size in nearby if not (0 < self.rows % size < self.min_rows or size % unit))
        return micro_batch_sizes(self.rows, next(fitting, micro_batch_size), 1)

    def agreed_sizes(self, micro_batch_size: int | None, count: int | None) -> list[int]:
        """`sizes`, or smaller ones if the ranks have agreed on a higher `count` of micro-batches."""
        sizes = self.sizes(micro_batch_size or self.rows)
        evenly = self.sizes(max(-(-self.rows // count), self.min_rows)) if count and len(sizes) < count else sizes
        return evenly if len(evenly) <= (count or 0) else sizes

    def split(self, micro_batch_size: int | None, count: int | None = None, *, is_evened: bool = True) -> list[Batch]:
        """Micro-batches of `agreed_sizes`, then padding up to `count`."""
        sizes = (
            self.agreed_sizes(micro_batch_size, count)
            if is_evened
            else micro_batch_sizes(self.rows, micro_batch_size or 1, 1)
        )
        if len(sizes) == 1:
            parts = [replace(self)]
        elif self.is_grouped and (lengths := lengths_of(self.data)):
            order = sorted(range(self.rows), key=lambda row: -lengths[row])  # the longest first, to fail early
            groups = [order[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
            taken = ((self.take(rows), lengths[rows[0]]) for rows in groups)
            parts = [replace(part, data=trimmed(part.data, longest)) for part, longest in taken]
        elif self.splitter.split is None:
            parts = [self.take(slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]
        elif len(given := self.splitter.split_by_user(self.data, sizes[0])) == len(sizes):
            parts = [replace(self, data=data) for data in given]
        else:
            raise InvalidArgumentError(
                f"split(batch, {sizes[0]}) gave {len(given)} micro-batches, but {self.rows} rows make {len(sizes)} of "
                "that size. Its second argument is the number of rows in each micro-batch."
            )
        parts += [replace(parts[-1], is_padding=True) for _ in range((count or 0) - len(parts))]
        for index, part in enumerate(parts):
            part.rows = sizes[min(index, len(sizes) - 1)]
        return parts

    def check_split(self) -> None:
        """Call the user's `split` once, so that a mistake in it shows now and not hours later."""
        if self.rows >= 2:
            self.split(-(-self.rows // 2))
        elif len(self.splitter.split_by_user(self.data, 2)) > 1:
            raise InvalidArgumentError("split's second argument is the number of rows in each micro-batch.")


def micro_batch_sizes(rows: int, micro_batch_size: int, smallest: int) -> list[int]:
    """Equal sizes and a remainder, which borrows from or joins its neighbour if it is below `smallest`."""
    whole, remainder = divmod(rows, max(micro_batch_size, 1))
    sizes = [micro_batch_size] * whole
    if not sizes or remainder >= smallest:
        return [*sizes, remainder]
    if remainder and micro_batch_size + remainder >= 2 * smallest:
        return [*sizes[:-1], micro_batch_size + remainder - smallest, smallest]
    return [*sizes[:-1], micro_batch_size + remainder]


def halvings(rows: int, smallest: int) -> list[int]:
    """The number of rows, and each half of the last that gives smaller micro-batches."""
    sizes = [rows]
    size = rows
    while size > smallest:
        size = max(smallest, -(-size // 2))
        if max(micro_batch_sizes(rows, size, smallest)) < max(micro_batch_sizes(rows, sizes[-1], smallest)):
            sizes.append(size)
    return sizes
