"""Finding the samples that make the costliest batch, in bounded time and memory."""

from __future__ import annotations

import heapq
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from autobatch.data.structure import Path, attribute_of, children, is_array, is_sequence
from autobatch.errors import InvalidArgumentError

Extents = dict[Path, tuple[int, ...]]
_AGREEING_SAMPLES = 300
_AGREEING_SHARE_OF_TIME = 0.1


@dataclass(frozen=True)
class Scan:
    """The costliest samples that a scan found.

    First come the longest in each dimension of each field, because padding takes each dimension's maximum. Then come
    the largest overall, because concatenation adds sizes up.
    """

    costliest: list[Any]
    seen: int
    is_complete: bool
    is_ragged: bool
    longest_count: int = 1  # how many of `costliest` are there for being longest in a dimension
    runner_up: Any = None  # the costliest of those that cost less than the first

    def for_trials(self, collate: Callable[[list[Any]], Any]) -> list[Any]:
        """`costliest`, and if batches are padded, a shorter one early among them.

        Rows that are all as long as can be need no mask, and attention then takes less memory than with one.
        """
        if self.runner_up is not None:
            first = self.costliest[0]
            with suppress(Exception):  # it may refuse so few rows; any other error will show in a trial
                if extents_of(collate([first, first])) == extents_of(collate([first, self.runner_up])):
                    return [
                        *self.costliest[: self.longest_count],
                        self.runner_up,
                        *self.costliest[self.longest_count :],
                    ]
        return self.costliest


def scan(
    samples: Iterable[tuple[Any, Any]],
    *,
    keep: int,
    seconds: float,
    is_spread: bool,
    on_progress: Callable[[int], None],
) -> Scan:
    """Look through `(handle, sample)` pairs, and give back handles.

    `is_spread` says that the order covers the data evenly, so that early agreement means something.
    """
    largest: list[tuple[int, int, Any]] = []
    longest: dict[tuple[Path, int], tuple[tuple[int, int], int, Any]] = {}
    two_highest_costs: dict[int, Any] = {}
    first: Extents | None = None
    is_ragged, is_complete, seen = False, True, 0
    began = time.monotonic()
    for handle, sample in samples:
        allowed = seconds
        if is_spread and not is_ragged and seen >= _AGREEING_SAMPLES:
            allowed *= _AGREEING_SHARE_OF_TIME
        if seen and time.monotonic() - began >= allowed:
            is_complete = False
            break
        extents = extents_of(sample)
        first = extents if first is None else first
        is_ragged = is_ragged or extents != first
        cost = cost_of(extents)
        for path, shape in extents.items():
            for axis, length in enumerate(shape):
                if (path, axis) not in longest or (length, cost) > longest[path, axis][0]:
                    longest[path, axis] = (length, cost), seen, handle
        (heapq.heappush if len(largest) < keep else heapq.heappushpop)(largest, (cost, -seen, handle))
        two_highest_costs.setdefault(cost, handle)
        if len(two_highest_costs) > 2:
            del two_highest_costs[min(two_highest_costs)]
        seen += 1
        on_progress(seen)
    ordered = {position: handle for _, position, handle in sorted(longest.values(), key=lambda c: -c[0][1])}
    longest_count = len(ordered)
    ordered.update((-position, handle) for _, position, handle in sorted(largest, reverse=True))
    runner_up = two_highest_costs[min(two_highest_costs)] if len(two_highest_costs) == 2 else None
    return Scan(list(ordered.values()), seen, is_complete, is_ragged, longest_count, runner_up)


def checked_lengths(lengths: Any) -> list[int]:
    try:
        checked = [operator.index(length) for length in (lengths.tolist() if is_array(lengths) else lengths)]
    except TypeError as error:
        raise InvalidArgumentError(f"lengths must hold one integer for each sample: {error}.") from None
    if min(checked, default=0) < 0:
        raise InvalidArgumentError(f"lengths[{checked.index(min(checked))}] is negative: {min(checked)}.")
    return checked


def spread(count: int) -> Iterator[int]:
    """Each of `range(count)` once, in an order whose every prefix covers the range evenly."""
    stride = max(1, round(count * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, count) > 1:
        stride += 1
    return (index * stride % count for index in range(count))


def extents_of(sample: Any) -> Extents:
    extents: Extents = {}
    _measure(sample, (), extents)
    return extents


def cost_of(extents: Extents) -> int:
    return sum(math.prod(shape) for shape in extents.values())


def _measure(node: Any, path: Path, extents: Extents) -> None:
    if isinstance(node, Tensor) and node.is_nested:  # its rows differ in length, so take the mean
        extents[path] = (node.size(0), -(-node.numel() // max(node.size(0), 1)))
    elif is_array(node):
        extents[path] = tuple(node.shape)
    elif isinstance(node, str | bytes):
        extents[path] = (len(node),)
    elif is_sequence(node) and (path or len(node) > 8) and _is_run(node):
        inner = [max(extents_of(item).values(), default=(), key=math.prod) for item in node if not _is_number(item)]
        extents[path] = (len(node), *map(max, zip(*inner, strict=False)))
    elif is_sequence(node) and node and _is_number(node[0]) and _is_number(node[-1]):
        extents[path] = (len(node),)
    elif (entries := _fields(node)) is not None:
        for key, child in entries.items():
            _measure(child, (*path, key), extents)
    elif isinstance(size := attribute_of(node, "size"), tuple):  # a PIL image
        extents[path] = size


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float)


def _is_run(items: Any) -> bool:
    """Whether a list holds like things that are not plain numbers: words, boxes, frames."""
    return not items or (not _is_number(items[0]) and type(items[0]) is type(items[-1]))


def _fields(node: Any) -> dict[Any, Any] | None:
    if (entries := children(node)) is not None:
        return entries
    if isinstance(node, PackedSequence):
        return {"data": node.data}
    if callable(to_dict := attribute_of(node, "to_dict")):  # a graph, a TensorDict, or a row of a data frame
        return children(to_dict())
    return {name: value for name, value in getattr(node, "__dict__", {}).items() if is_array(value)} or None
