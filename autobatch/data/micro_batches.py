"""Splitting a batch into micro-batches, by its layout or with the user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from autobatch.data.batches import Layout, UnsplittableBatchError, layout_of
from autobatch.data.costliest import cost_of, extents_of
from autobatch.data.structure import Path, leaves
from autobatch.errors import InvalidArgumentError

Split = Callable[[Any, int], Iterable[Any]]


class Splitter:
    """How a step's batches are split: with `split`, or else by their layout, and into no fewer than `min_rows()`."""

    def __init__(self, split: Split | None = None, min_rows: Callable[[], int] = lambda: 1) -> None:
        if split is not None and not callable(split):
            raise InvalidArgumentError(f"split must be a function of (batch, micro_batch_size), not {split!r}.")
        self.split, self.min_rows = split, min_rows
        self.last_layout: Layout | None = None

    def layout(self, data: Any) -> Layout:
        try:
            self.last_layout = layout_of(data, self.last_layout)
        except UnsplittableBatchError as problem:
            raise UnsplittableBatchError(
                f"This batch cannot be split without guessing: {problem}. Pass what all rows share as a further "
                "argument, or say how to split the batch with split=lambda batch, micro_batch_size: [micro_batches]."
            ) from None
        return self.last_layout

    def split_by_user(self, data: Any, micro_batch_size: int) -> list[Any]:
        parts = self.split(data, micro_batch_size) if self.split else ()
        if not isinstance(parts, Iterable):
            raise InvalidArgumentError(f"split must return the micro-batches, but it returned {type(parts).__name__}.")
        return list(parts)


@dataclass
class Batch:
    """A batch or a micro-batch, with the step's further arguments. Its rows are counted only when they are needed."""

    data: Any
    splitter: Splitter = field(default_factory=Splitter)
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_part: bool = False  # of a larger batch
    # Run only because other ranks have more micro-batches. It must change nothing.
    is_padding: bool = False
    # For each optimizer, the updates that a failed attempt has already made from these rows.
    updates_made: tuple[int, ...] = ()

    @cached_property
    def tensors(self) -> list[tuple[Path, Tensor]]:
        return [(path, leaf) for path, leaf in leaves(self.data) if isinstance(leaf, Tensor)]

    @cached_property
    def _layout(self) -> Layout:
        return self.splitter.layout(self.data)

    @cached_property
    def min_rows(self) -> int:
        return self.splitter.min_rows()

    @cached_property
    def rows(self) -> int:
        return len(self.splitter.split_by_user(self.data, 1)) if self.splitter.split else self._layout.rows

    def rows_for_display(self) -> int | None:
        """Quicker than `rows`: it takes the layout to be the last one, and never calls the user's `split`."""
        per_row = self.splitter.last_layout.per_row if self.splitter.last_layout else ()
        for path, tensor in self.tensors:
            if path in per_row and tensor.ndim:
                return tensor.shape[0]
        try:
            return None if self.splitter.split else self.rows
        except UnsplittableBatchError:
            return None

    @cached_property
    def cost_per_row(self) -> float:
        return max(cost_of(extents_of(self.data)), 1) / max(self.rows, 1)

    def sizes(self, micro_batch_size: int) -> list[int]:
        """The rows of each micro-batch."""
        if self.splitter.split is None:
            return micro_batch_sizes(self.rows, micro_batch_size, self.min_rows)
        # The user's function cannot even out a short remainder, so look for a size nearby that leaves none.
        nearby = (*range(micro_batch_size, self.min_rows - 1, -1), *range(micro_batch_size + 1, self.rows + 1))
        size = next((size for size in nearby if not 0 < self.rows % size < self.min_rows), micro_batch_size)
        return micro_batch_sizes(self.rows, size, 1)

    def agreed_sizes(self, micro_batch_size: int | None, count: int | None) -> list[int]:
        """`sizes`, or smaller ones if the ranks have agreed on a higher `count` of micro-batches."""
        sizes = self.sizes(micro_batch_size or self.rows)
        evenly = self.sizes(max(-(-self.rows // count), self.min_rows)) if count and len(sizes) < count else sizes
        return evenly if len(evenly) <= (count or 0) else sizes

    def split(self, micro_batch_size: int | None, count: int | None = None) -> list[Batch]:
        """Micro-batches of `agreed_sizes`, then padding up to `count`."""
        if count == 1:
            return [self]
        sizes = self.agreed_sizes(micro_batch_size, count)
        if len(sizes) == 1:
            parts = [self.data]
        elif self.splitter.split is None:
            parts = [self._layout.take(self.data, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]
        elif len(parts := self.splitter.split_by_user(self.data, sizes[0])) != len(sizes):
            raise InvalidArgumentError(
                f"split(batch, {sizes[0]}) gave {len(parts)} micro-batches, but {self.rows} rows make {len(sizes)} of "
                "that size. Its second argument is the number of rows in each micro-batch."
            )
        micro_batches = []
        for index in range(count or len(sizes)):
            real = min(index, len(sizes) - 1)
            micro_batches.append(
                replace(self, data=parts[real], is_part=True, is_padding=self.is_padding or index > real)
            )
            micro_batches[-1].rows = sizes[real]
        return micro_batches

    def check_splittable(self) -> None:
        """Split once, so that a batch which cannot be split is refused now and not hours later."""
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
    """The micro-batch sizes to choose from, falling. They are few, because each may cost a compilation."""
    sizes = [rows]
    size = rows
    while size > smallest:
        size = max(smallest, -(-size // 2))
        if max(micro_batch_sizes(rows, size, smallest)) < max(micro_batch_sizes(rows, sizes[-1], smallest)):
            sizes.append(size)
    return sizes
