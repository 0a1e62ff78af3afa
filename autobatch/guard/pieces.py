"""Cutting a batch into pieces, by its layout or with the user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from autobatch.data.batches import Layout, UnsplittableBatchError, layout_of
from autobatch.data.costliest import cost_of, extents_of
from autobatch.data.structure import leaves
from autobatch.errors import InvalidArgumentError
from autobatch.guard.policy import piece_sizes

Split = Callable[[Any, int], Iterable[Any]]


class Cutter:
    def __init__(self, split: Split | None) -> None:
        if split is not None and not callable(split):
            raise InvalidArgumentError(f"split must be a function of (batch, micro_batch_size), not {split!r}.")
        self.split = split
        self.last_layout: Layout | None = None

    def layout(self, batch: Any) -> Layout:
        try:
            self.last_layout = layout_of(batch, self.last_layout)
        except UnsplittableBatchError as problem:
            raise UnsplittableBatchError(
                f"This batch cannot be split without guessing: {problem}. Pass what all rows share as a further "
                "argument, or say how to cut the batch with split=lambda batch, micro_batch_size: [pieces]."
            ) from None
        return self.last_layout

    def split_by_user(self, batch: Any, micro_batch_size: int) -> list[Any]:
        pieces = self.split(batch, micro_batch_size) if self.split else ()
        if not isinstance(pieces, Iterable):
            raise InvalidArgumentError(f"split must return the pieces, but it returned {type(pieces).__name__}.")
        return list(pieces)


@dataclass
class Piece:
    """A batch or a part of one. Its rows are counted only when they are needed."""

    batch: Any
    cutter: Cutter
    # Run only because other ranks have more pieces. It must change nothing.
    is_padding: bool = False
    # For each optimizer, the updates that a failed attempt has already made from these rows.
    updates_made: tuple[int, ...] = ()

    @cached_property
    def _layout(self) -> Layout:
        return self.cutter.layout(self.batch)

    @cached_property
    def rows(self) -> int:
        return len(self.cutter.split_by_user(self.batch, 1)) if self.cutter.split else self._layout.rows

    def rows_as_last_time(self) -> int:
        """Quicker than `rows`, and only for display: it takes the batch to be laid out as the last one was."""
        per_row = self.cutter.last_layout.per_row if self.cutter.last_layout else ()
        for path, leaf in leaves(self.batch):
            if path in per_row and isinstance(leaf, Tensor) and leaf.ndim:
                return leaf.shape[0]
        return self.rows

    @cached_property
    def cost_per_row(self) -> float:
        return max(cost_of(extents_of(self.batch)), 1) / max(self.rows, 1)

    def sizes(self, micro_batch_size: int, smallest: int) -> list[int]:
        if self.cutter.split is None:
            return piece_sizes(self.rows, micro_batch_size, smallest)
        # The user's function cannot even out a short remainder, so look for a size nearby that leaves none.
        nearby = (*range(micro_batch_size, smallest - 1, -1), *range(micro_batch_size + 1, self.rows + 1))
        size = next((size for size in nearby if not 0 < self.rows % size < smallest), micro_batch_size)
        return piece_sizes(self.rows, size, 1)

    def cut(self, sizes: list[int], count: int) -> list[Piece]:
        """Pieces of these sizes, then padding up to `count`."""
        if len(sizes) == 1:
            batches = [self.batch]
        elif self.cutter.split is None:
            batches = [self._layout.take(self.batch, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]
        elif len(batches := self.cutter.split_by_user(self.batch, sizes[0])) != len(sizes):
            raise InvalidArgumentError(
                f"split(batch, {sizes[0]}) gave {len(batches)} pieces, but {self.rows} rows in pieces of "
                f"{sizes[0]} make {len(sizes)}. Its second argument is the number of rows in each piece."
            )
        pieces = []
        for index in range(count):
            real = min(index, len(sizes) - 1)
            piece = Piece(batches[real], self.cutter, self.is_padding or index > real, self.updates_made)
            piece.rows = sizes[real]
            pieces.append(piece)
        return pieces
