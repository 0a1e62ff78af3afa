"""Which different rows to try, since copies of one row do not show what Python makes of the batch's values."""

from __future__ import annotations

from typing import NamedTuple

from autobatch.data.differences import differing_rows
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path
from autobatch.strategies.expected import Expected


class RowPairs(NamedTuple):
    """The pairs of rows whose results are compared, those whose code is, and the values in which no rows differ."""

    for_results: list[tuple[int, int]]
    for_code: list[tuple[int, int]]
    unvaried: frozenset[Path]


def pairs_to_try(batch: Batch, expected: Expected | None, *, has_doubts: bool, divides_by_a_number: bool) -> RowPairs:
    """A step about which there are doubts is compared on other rows in any case."""
    has_own_values = expected is not None and expected.can_count_rows
    sees_values = expected is not None and expected.sees_values
    # On copies of a row, `len(batch) * max(lengths)` grows just as `sum(lengths)` does, but it does not add up.
    may_count = sees_values and divides_by_a_number
    may_branch = sees_values and not has_doubts
    if not (has_own_values or may_count or may_branch):
        return RowPairs([], [], frozenset())
    differing = differing_rows(batch, batch.layout.axes if batch.layout and (may_count or may_branch) else ())
    pairs = sorted(set(filter(None, differing.values())))
    return RowPairs(
        pairs if may_count or has_own_values else [],
        pairs if may_branch else [],
        frozenset(path for path, rows in differing.items() if rows is None),
    )
