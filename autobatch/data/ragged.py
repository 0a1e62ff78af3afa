"""Entries that hold any number of items for each row, one row's after another's, as `pixel_values` holds images."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autobatch.data.structure import Path, node_at

_MOST_TOKENS = 3


class Counts(NamedTuple):
    """What a row's number of items is in proportion to: its `token`s at `path`, the number at `path`, or nothing."""

    path: Path | None = None
    token: int | None = None

    def of(self, inputs: Any, rows: int, items: int) -> list[int] | None:
        """How many of the items each row has. None if they do not divide that way."""
        if self.path is None:
            weights = [1] * rows
        else:
            source = node_at(inputs, self.path)
            weights = (source if self.token is None else (source == self.token).flatten(1).sum(1)).tolist()
        total = sum(weights)
        if total <= 0 or any(weight < 0 or weight * items % total for weight in weights):
            return None
        return [weight * items // total for weight in weights]


def possible_counts(inputs: Any, with_rows: list[Path], rows: int, items: int) -> list[Counts]:
    """The ways to share out this many items that the batch's own integers suggest, each with another result."""
    found: dict[tuple[int, ...], Counts] = {}
    for counts in (*_from_integers(inputs, with_rows, items), Counts()):
        if (each := counts.of(inputs, rows, items)) is not None and each != [1] * rows:
            found.setdefault(tuple(each), counts)
    return list(found.values())


def _from_integers(inputs: Any, paths: list[Path], items: int) -> Iterator[Counts]:
    for path in paths:
        source = node_at(inputs, path)
        if not isinstance(source, Tensor) or source.dtype not in (torch.int32, torch.int64):
            continue
        if source.ndim == 1:
            yield from [Counts(path)] if source.sum() == items else []
            continue
        # An item has several tokens, as an image has, or a token several items, as with merged patches.
        tokens, totals = (each.tolist() for each in source.cpu().unique(return_counts=True))
        by_frequency = sorted(zip(totals, tokens, strict=True), reverse=True)
        dividing = [token for total, token in by_frequency if total % items == 0 or (total > 1 and items % total == 0)]
        yield from (Counts(path, token) for token in dividing[:_MOST_TOKENS])
