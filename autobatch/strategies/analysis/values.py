"""What the analysis knows about a tensor: how it depends on the rows of the batch."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from autobatch.strategies.analysis.records import Key, Op
from autobatch.strategies.analysis.rows import Owners, in_blocks


class Kind(enum.Enum):
    """How a tensor depends on the rows."""

    SHARED = enum.auto()  # not at all, as a weight
    ROWS = enum.auto()  # each position along one axis depends on one row alone
    SUM = enum.auto()  # a sum over the rows or, with denominators, a mean
    COUNT = enum.auto()  # a sum that was made safe to divide by, as `clamp(min=1)` does
    MAX = enum.auto()
    MIN = enum.auto()
    UNINITIALIZED = enum.auto()
    MIXED = enum.auto()  # in any other way, or in a way that is not known


class Evidence(enum.Enum):
    """What a reason rests on, which says how it weighs against an analysis of other rows."""

    OPERATORS = enum.auto()
    NO_RESULT = enum.auto()  # the rows that were tried raised an error, or did not fit
    SLIGHT_DIFFERENCE = enum.auto()  # between rows together and apart, which rounding makes now and then
    LARGE_DIFFERENCE = enum.auto()


class Reason(NamedTuple):
    """Why a split may change the result. Unless `is_certain`, the analysis only could not tell."""

    text: str
    is_certain: bool = True
    evidence: Evidence = Evidence.OPERATORS


class Reading(NamedTuple):
    """Where a number can be read while a micro-batch runs: an operator, and an argument's name or a rule's."""

    key: Key
    what: str


class Denominator(NamedTuple):
    """A divisor that adds up over micro-batches. The whole batch's is `max(sum of counts + offset, minimum)`."""

    divisor: Reading
    counted: Reading
    is_by_rows: bool = False
    offset: float = 0.0
    minimum: float = 0.0
    is_from_python: bool = False  # a number whose count was not seen, and may have been clamped


@dataclass(frozen=True)
class Value:
    """One tensor's kind, with the details that the kind needs."""

    kind: Kind
    axis: int = 0
    owners: Owners | None = None  # None if all positions are alike, so that any row may own them
    is_positional: bool = False  # it holds the places of rows in the batch, as `arange(len(batch))` does
    is_arange: bool = False  # and nothing but those places
    is_ragged: bool = False  # rows may own different numbers of positions, as after `x[mask]`
    denominators: frozenset[Denominator] = frozenset()
    has_constant: bool = False  # a mean to which something shared was added
    is_zero: bool = False
    same_in_parts: frozenset[bool] = frozenset()  # the answers that the whole batch gives if all micro-batches do
    count: Denominator | None = None
    reason: Reason | None = None

    def can_concatenate(self, shape: tuple[int, ...], rows: int) -> bool:
        """Whether it holds the rows in their order, and depends on neither their places nor their number."""
        if self.kind is not Kind.ROWS or self.is_positional or self.denominators:
            return False
        return self.owners in (None, in_blocks(shape[self.axis], rows))


SHARED = Value(Kind.SHARED)
EITHER_ANSWER = frozenset({False, True})


def mixed(op: Op, problem: str, *, is_certain: bool = True) -> Value:
    return Value(
        Kind.MIXED, reason=Reason(f"`{op.name}` at {op.key[0]} {problem}", is_certain and not op.key[0].is_harmless)
    )
