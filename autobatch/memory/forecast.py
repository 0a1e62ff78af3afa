"""The memory model: from traces of tiny batches to the peak of a large one.

Each allocation of a step is fitted against batch size on its own. The peak is then the highest point of their sum
over the step. Fitting the peak itself fails, because at tiny sizes it sits in the optimizer and hardly moves.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

LARGEST_BATCH_SIZE = 2**31 - 1
BETWEEN_OPERATORS = -1
_PROBES_USED = 3
_PADDING_SHARE = 0.02
# Between sizes this small, a kernel's change of algorithm looks like steep growth.
_TINY_BATCH_SIZE = 8


class Event(NamedTuple):
    """An allocation, or with negative `nbytes` a release, made by `Trace.operators[operator]`."""

    operator: int
    address: int
    nbytes: int
    stream: int = 0


@dataclass
class Trace:
    """The allocations of some steps, in order, with the operators that made them."""

    start_bytes: int
    operators: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    owners: dict[int, str] = field(default_factory=dict)  # the module that ran each operator, where one did
    earlier_allocations: int = 0  # those before the last step, if there were several steps

    def peak_bytes(self) -> int:
        level = peak = self.start_bytes
        for event in self.events:
            level += event.nbytes
            peak = max(peak, level)
        return peak

    def drop_idle_operators(self) -> None:
        """Forget those that allocated nothing. A first step runs more of them, and would not match later ones."""
        used = sorted({event.operator for event in self.events} - {BETWEEN_OPERATORS})
        index = {old: new for new, old in enumerate(used)}
        self.operators = [self.operators[old] for old in used]
        self.owners = {index[old]: owner for old, owner in self.owners.items() if old in index}
        self.events = [event._replace(operator=index.get(event.operator, BETWEEN_OPERATORS)) for event in self.events]

    def summarize(self, operator: int, known: tuple[int, int] | None) -> tuple[int, int]:
        """Replace an operator's allocations by one block that it keeps and one that takes it to its peak.

        Returns those two levels, which are the `known` ones if any are given.
        """
        own = [index for index, event in enumerate(self.events) if event.operator == operator]
        events = self.events[own[0] : own[-1] + 1]
        levels = list(accumulate(event.nbytes for event in events))
        kept, peak = known or (max(levels[-1], 0), max(levels))
        blocks = [Event(operator, -1, kept), Event(operator, -2, peak - kept), Event(operator, -2, kept - peak)]
        self.events[own[0] : own[-1] + 1] = [block for block in blocks if block.nbytes]
        return kept, peak


class Curve(NamedTuple):
    """Bytes as a polynomial in the batch size."""

    constant: float = 0.0
    per_sample: float = 0.0
    per_pair: float = 0.0

    def at(self, batch_size: float) -> float:
        return self.constant + batch_size * (self.per_sample + batch_size * self.per_pair)

    def plus(self, other: Curve, times: float = 1.0) -> Curve:
        return Curve(self[0] + times * other[0], self[1] + times * other[1], self[2] + times * other[2])


class Move(NamedTuple):
    """One entry of a forecast step: take `curve` bytes for `block`, or with no curve give the block back."""

    block: int
    curve: Curve | None
    stream: int = 0
    owner: str | None = None


@dataclass(frozen=True)
class Forecast:
    """Peak memory by batch size: one curve for each point of a step at which the peak may fall."""

    curves: Sequence[Curve]
    moves: Sequence[Move] = ()  # the step's allocations, for a replay
    # Whether a step may leave anything behind that grows with the batch, such as a recurrent state.
    carries_samples: bool = True
    last_step: Sequence[Move] = ()  # the tail of `moves` that later steps would repeat

    def peak_bytes(self, batch_size: float) -> float:
        return max(curve.at(batch_size) for curve in self.curves)

    def growth_by_owner(self, batch_size: int) -> dict[str, int]:
        """What each module's forward pass holds for the samples when they all hold most, the largest first."""
        owned = ((move.block, move.curve) for move in self.moves if move.curve and move.owner)
        growth = {block: curve.at(batch_size) - curve.constant for block, curve in owned}
        levels = list(accumulate(growth.get(move.block, 0) * (1 if move.curve else -1) for move in self.moves))
        live = {}
        for move in self.moves[: levels.index(max(levels)) + 1] if levels else ():
            live[move.block] = move.owner if move.curve else None
        totals: Counter[str] = Counter()
        for block, owner in live.items():
            if owner is not None:
                totals[owner] += int(growth[block])
        return {owner: nbytes for owner, nbytes in totals.most_common() if nbytes > 0}

    def largest_batch_size(self, budget_bytes: float) -> int:
        """The largest size whose peak is within the budget, or 0."""
        fits, too_large = 0, LARGEST_BATCH_SIZE + 1
        while too_large - fits > 1:
            middle = (fits + too_large) // 2
            if self.peak_bytes(middle) <= budget_bytes:
                fits = middle
            else:
                too_large = middle
        return fits


def line_through(peaks: Mapping[int, int]) -> Forecast | None:
    """The rough forecast that peaks alone allow, or None if they do not rise."""
    if len(peaks) < 2:
        return None
    forecast = lines_through(sorted(peaks.items())[-2:])
    return forecast if forecast.curves[0].per_sample else None


def lines_through(peaks: Sequence[tuple[int, int]]) -> Forecast:
    """A line from each size and its peak to the next. One that is steeper than the last holds only for a while."""
    lines = []
    for (small, low), (large, high) in pairwise(peaks):
        slope = max(high - low, 0) / (large - small)
        lines.append(Curve(high - slope * large, slope))
    return Forecast([line for line in lines if line.per_sample <= lines[-1].per_sample])


def comparable(traces: Mapping[int, Trace]) -> list[int]:
    """The largest few batch sizes whose steps ran the same operators as the largest, in rising order."""
    sizes = sorted(traces)
    return [size for size in sizes if traces[size].operators == traces[sizes[-1]].operators][-_PROBES_USED:]


def fit(traces: Mapping[int, Trace]) -> Forecast | None:
    """The forecast from traces by batch size, or None unless two of them are comparable."""
    sizes = comparable(traces)
    if len(sizes) < 2:
        return None
    reference = traces[sizes[-1]]
    groups = {size: _allocations_by_operator(traces[size]) for size in sizes}
    curves: dict[int, Curve] = {}
    for key, indices in groups[sizes[-1]].items():
        amounts = {size: [traces[size].events[i].nbytes for i in groups[size].get(key, ())] for size in sizes}
        curves.update(zip(indices, _fit_group(amounts, is_scratch=key[1]), strict=True))
    return _assemble(reference, curves)


def peak_of(trace: Trace) -> int:
    """That of a later step at the trace's own size."""
    return int(_assemble(trace, dict(enumerate(Curve(event.nbytes) for event in trace.events))).peak_bytes(0))


def _allocations_by_operator(trace: Trace) -> dict[tuple[int, bool], list[int]]:
    """Indices of the allocations, by operator and by whether that same operator released them."""
    live: dict[int, int] = {}
    scratch = set()
    for index, event in enumerate(trace.events):
        if event.nbytes > 0:
            live[event.address] = index
        elif (born := live.pop(event.address, None)) is not None and trace.events[born].operator == event.operator:
            scratch.add(born)
    groups = defaultdict(list)
    for index, event in enumerate(trace.events):
        if event.nbytes > 0:
            groups[event.operator, index in scratch and event.operator != BETWEEN_OPERATORS].append(index)
    return groups


def _fit_group(amounts: Mapping[int, list[int]], *, is_scratch: bool) -> list[Curve]:
    """A curve for each block that one operator allocated at the largest size."""
    blocks = amounts[max(amounts)]
    alike = [size for size in amounts if len(amounts[size]) == len(blocks)]
    if len(alike) >= 2:
        return [_fit_block([(size, amounts[size][i]) for size in alike], is_scratch) for i in range(len(blocks))]
    total = _fit_block([(size, sum(amounts[size])) for size in amounts], is_scratch)
    return [Curve().plus(total, nbytes / sum(blocks)) for nbytes in blocks]


def _fit_block(points: Sequence[tuple[int, int]], is_scratch: bool) -> Curve:
    (n2, y2), (n3, y3) = points[-2:]
    slope = (y3 - y2) / (n3 - n2)
    if len(points) == 3:
        n1, y1 = points[0]
        if (y3 - y2) * (n2 - n1) != (y2 - y1) * (n3 - n2):
            # A tensor with an entry for each pair of rows fits a parabola through zero exactly. Padding does not.
            through_zero = (y3 * n2 - y2 * n3) * n1 * (n2 - n1) == (y2 * n1 - y1 * n2) * n3 * (n3 - n2)
            per_pair = (y3 / n3 - y2 / n2) / (n3 - n2)
            if through_zero and per_pair > 0 and y1 > 0:
                return Curve(0, y3 / n3 - per_pair * n3, per_pair)
            overall = (y3 - y1) / (n3 - n1)
            if abs(y3 - overall * (n3 - n2) - y2) <= _PADDING_SHARE * y3:
                slope = overall  # the wider base averages the padding out
            elif is_scratch and n3 <= _TINY_BATCH_SIZE:
                return Curve(y3)
    slope = min(max(slope, 0.0), y3 / max(n3 - 1, 1))
    return Curve(y3 - slope * n3, slope)


def _assemble(trace: Trace, curves: Mapping[int, Curve]) -> Forecast:
    moves: list[Move] = []
    live: dict[int, int] = {}
    for index, event in enumerate(trace.events):
        if event.nbytes > 0:
            live[event.address] = index
            moves.append(Move(index, curves[index], event.stream, trace.owners.get(event.operator)))
        elif event.address in live:
            moves.append(Move(live.pop(event.address), None))
    # What outlives the step, optimizer state above all, is there from the start of the next.
    carried = set(live.values())
    level = Curve(trace.start_bytes)
    for block in carried:
        level = level.plus(curves[block])
    levels, rising = [], True
    for move in moves:
        if move.block in carried:
            continue
        if rising and move.curve is None:
            levels.append(level)
        rising = move.curve is not None
        level = level.plus(curves[move.block], 1 if rising else -1)
    carries_samples = any(curves[block].per_sample or curves[block].per_pair for block in carried)
    allocations = [position for position, move in enumerate(moves) if move.curve is not None]
    last_step = moves[min(allocations[trace.earlier_allocations :], default=len(moves)) :]
    return Forecast(_undominated([*levels, level]), moves, carries_samples, last_step)


def _undominated(curves: Iterable[Curve]) -> list[Curve]:
    kept: list[Curve] = []
    for curve in sorted(set(curves), reverse=True):
        if not any(other.per_sample >= curve.per_sample and other.per_pair >= curve.per_pair for other in kept[-8:]):
            kept.append(curve)
    return kept
