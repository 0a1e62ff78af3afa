"""Checking that what two and three rows showed still holds for the whole batch, as `len(batch) // 8` would not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path, name_of
from autobatch.strategies.analysis.calls import Call, Handover, Place, calls_by_place
from autobatch.strategies.analysis.operators import WRITTEN_OUTSIDE
from autobatch.strategies.analysis.pair import Sizes
from autobatch.strategies.analysis.records import ModuleCall
from autobatch.strategies.analysis.runs import Run, Runner
from autobatch.strategies.analysis.sites import Site
from autobatch.strategies.analysis.trace import Trace
from autobatch.strategies.analysis.values import Reason

_MOST_ROWS = 4096


class Dependence(NamedTuple):
    """What depends on the number of rows in a way that a few rows did not show, and the modules in which it does."""

    reason: Reason | None = None
    modules: frozenset[nn.Module] = frozenset()


def rows_at_full_size(batch: Batch) -> int:
    return min(batch.rows, _MOST_ROWS * batch.splitter.multiple_of)


def rows_vouched_for(batch: Batch) -> float:
    """The most rows for which this batch's comparison stands. Beyond `_MOST_ROWS`, another would show no more."""
    is_final = batch.splitter.split is not None or batch.rows >= _MOST_ROWS * batch.splitter.multiple_of
    return math.inf if is_final else batch.rows


def compare_with_full_size(
    runner: Runner, batch: Batch, row: int, sizes: Sizes, small: Trace, large: Trace, outputs: dict[Path, Any]
) -> Dependence:
    """Run on fake tensors, which take no memory. Of a step that cannot run on them, only the start is compared."""
    if batch.splitter.split is not None:
        return Dependence()
    to_full = Sizes(sizes.large, max(sizes.large, rows_at_full_size(batch)))
    has_more_rows = to_full.large > to_full.small
    full = runner.run(batch.copies_of(row, to_full.large), is_fake=True, like=large) if has_more_rows else Run(large)
    if (problems := _problems(small, large, full, sizes, to_full)) and has_more_rows:
        # The cause may be the fake tensors rather than the size, so compare like with like.
        small, large = [runner.run(batch.copies_of(row, rows), is_fake=True, like=large).trace for rows in sizes]
        problems = _problems(small, large, full, sizes, to_full)
    if not problems:
        return Dependence(_problem_of_outputs(outputs, full, to_full))
    modules = frozenset(module for trace in (large, full.trace) for module in _modules_around(problems, trace))
    return Dependence(Reason(next(iter(problems.values()))), modules)


def _modules_around(places: Collection[Place], trace: Trace) -> Iterator[nn.Module]:
    modules = {place.module for place in places if isinstance(place, Handover)}
    for call in trace.calls:
        if call.module in modules or any(op.key[0] in places for op in trace.ops[call.start : call.stop]):
            outer: ModuleCall | None = call
            while outer is not None:
                yield outer.module
                outer = outer.parent


def _problems(small: Trace, large: Trace, full: Run, sizes: Sizes, to_full: Sizes) -> dict[Place, str]:
    problems: dict[Place, str] = {}
    traces = small, large, full.trace
    names = [_names_by_site(trace) for trace in traces]
    irregular = {site for site in names[1] if not _line_up(*(each.get(site, []) for each in names))}
    calls = [calls_by_place(trace, irregular) for trace in traces]
    for place in calls[1] | calls[2]:
        few, more, all_ = (each.get(place, []) for each in calls)
        if [call.name for call in few] != [call.name for call in more]:
            continue
        if more and all_ and {call.name for call in more} != {call.name for call in all_}:
            # torch may choose another kernel for this size, as it does for `cdist`. The function must be the same.
            few, more, all_ = map(_functions_of, (few, more, all_))
        what = f"the code at {place}" if isinstance(place, Site) else place
        if len(all_) > len(more) or (len(all_) < len(more) and not full.error):
            problems[place] = f"{what} runs only for some numbers of rows"
        elif not all(_agree(*each, sizes, to_full) for each in zip(few, more, all_, strict=False)):
            problems[place] = f"{what} depends on the number of rows, and not as a mean does"
    return problems


def _functions_of(calls: list[Call]) -> list[Call]:
    """A write outside torch is no part of any kernel, so it stays."""
    return list(filter(None, (call if call.name == WRITTEN_OUTSIDE else call.function for call in calls)))


def _agree(small: Call, large: Call, full: Call, sizes: Sizes, to_full: Sizes) -> bool:
    if len(small.rest) != len(large.rest):  # it takes a list with an item for each row
        return True
    if not small.rest == large.rest == full.rest:
        return False
    return all(_holds(*each, sizes, to_full) for each in zip(small.numbers, large.numbers, full.numbers, strict=True))


def _holds(small: Any, large: Any, full: Any, sizes: Sizes, to_full: Sizes) -> bool:
    """Whether what stayed the same, or in proportion, still does. What did neither has been judged already."""
    if small == large:
        return bool(full == large)
    if not all(isinstance(each, int | float) for each in (small, large, full)):
        return True
    if sizes.grows(small, large):
        return to_full.grows(large, full)
    return not sizes.grows(large, small) or to_full.grows(full, large)


def _names_by_site(trace: Trace) -> dict[Site, list[str]]:
    names = defaultdict(list)
    for op in trace.ops:
        names[op.key[0]].append(op.name)
    return names


def _line_up(small: list[str], large: list[str], full: list[str]) -> bool:
    """The run on fake tensors may have stopped early."""
    return small == large and full == large[: len(full)]


def _problem_of_outputs(outputs: dict[Path, Any], full: Run, to_full: Sizes) -> Reason | None:
    is_made_up = full.trace.runner.has_made_up_number or full.trace.runner.has_made_up_mask
    for path, whole in () if is_made_up else full.plain_outputs().items():
        value = outputs.get(path, whole)
        if value != whole and not (type(whole) is type(value) is int and to_full.grows(value, whole)):
            return Reason(f"{name_of(path, 'output')} depends on the number of rows, and not as a sum does")
    return None
