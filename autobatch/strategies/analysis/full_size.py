"""Checking that what two and three rows showed still holds for the whole batch, as `len(batch) // 8` would not."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path, name_of
from autobatch.strategies.analysis.pair import Sizes
from autobatch.strategies.analysis.runs import Run, Runner
from autobatch.strategies.analysis.sites import Site
from autobatch.strategies.analysis.trace import Ref, Trace
from autobatch.strategies.analysis.values import Reason

_MOST_ROWS = 4096


class Dependence(NamedTuple):
    """What depends on the number of rows in a way that a few rows did not show, and the modules in which it does."""

    reason: Reason | None = None
    modules: frozenset[nn.Module] = frozenset()


class _Call(NamedTuple):
    """An operator, with its numbers, the lengths of its tensors and where those come from."""

    name: str
    facts: list[Any]


def compare_with_full_size(
    runner: Runner, batch: Batch, row: int, sizes: Sizes, small: Trace, large: Trace, outputs: dict[Path, Any]
) -> Dependence:
    """Run on fake tensors, which take no memory. Of a step that cannot run on them, only the start is compared."""
    to_full = Sizes(sizes.large, min(batch.rows, _MOST_ROWS * batch.splitter.multiple_of))
    if to_full.large <= to_full.small or batch.splitter.split is not None:
        return Dependence()
    full = runner.run(batch.copies_of(row, to_full.large), is_fake=True, like=large)
    if problems := _problems(small, large, full, sizes, to_full):
        # The cause may be the fake tensors rather than the size, so compare like with like.
        small, large = [runner.run(batch.copies_of(row, rows), is_fake=True, like=large).trace for rows in sizes]
        problems = _problems(small, large, full, sizes, to_full)
    if not problems:
        return Dependence(_problem_of_outputs(outputs, full, to_full))
    modules = (
        call.module
        for trace in (large, full.trace)
        for call in trace.calls
        if any(op.key[0] in problems for op in trace.ops[call.start : call.stop])
    )
    return Dependence(Reason(next(iter(problems.values()))), frozenset(modules))


def _problems(small: Trace, large: Trace, full: Run, sizes: Sizes, to_full: Sizes) -> dict[Site, str]:
    problems, calls = {}, [_calls_by_site(trace) for trace in (small, large, full.trace)]
    for site in calls[1] | calls[2]:
        few, more, all_ = (each.get(site, []) for each in calls)
        names = [[call.name for call in each] for each in (few, more, all_)]
        # If one call runs other operators, torch has chosen another kernel for this size, as it does for `cdist`.
        is_other_kernel = more and all_ and set(names[1]) != set(names[2])
        if names[0] != names[1] or is_other_kernel:
            continue
        if len(all_) > len(more) or (len(all_) < len(more) and not full.error):
            problems[site] = f"the code at {site} runs only for some numbers of rows"
            continue
        for one, other, whole in zip(few, more, all_, strict=False):
            if len(one.facts) == len(other.facts) and not (
                len(whole.facts) == len(other.facts)
                and all(_holds(*each, sizes, to_full) for each in zip(one.facts, other.facts, whole.facts, strict=True))
            ):
                problems[site] = f"`{whole.name}` at {site} depends on the number of rows, and not as a mean does"
    return problems


def _holds(small: Any, large: Any, full: Any, sizes: Sizes, to_full: Sizes) -> bool:
    """Whether what stayed the same, or in proportion, still does. What did neither has been judged already."""
    if small == large:
        return bool(full == large)
    if not all(isinstance(each, int | float) for each in (small, large, full)):
        return True
    if sizes.grows(small, large):
        return to_full.grows(large, full)
    return not sizes.grows(large, small) or to_full.grows(full, large)


def _calls_by_site(trace: Trace) -> dict[Site, list[_Call]]:
    origins: dict[int, object] = {ref.id: op.key[0] for op in trace.ops for ref in op.outputs} | trace.parameter_ids()

    def facts_of(value: Any) -> list[Any]:
        if isinstance(value, Ref):
            return [origins.get(value.id), *value.shape]
        if isinstance(value, list):
            return [fact for each in value for fact in facts_of(each)]
        return [value] if isinstance(value, int | float | str) else []

    calls = defaultdict(list)
    for op in trace.ops:
        if not (op.key[0].is_harmless or op.is_wrappers_own or op.is_for_show):
            made = trace.contents.get(op.outputs[0].id) if op.name == "lift_fresh" else None
            numbers = None if made is None else made.flatten().tolist()
            facts = facts_of([*op.arguments.values(), *op.outputs, op.norm])
            calls[op.key[0]].append(_Call(op.name, [*facts, numbers]))
    return calls


def _problem_of_outputs(outputs: dict[Path, Any], full: Run, to_full: Sizes) -> Reason | None:
    is_made_up = full.trace.runner.has_made_up_number or full.trace.runner.has_made_up_mask
    for path, whole in () if is_made_up else full.plain_outputs().items():
        value = outputs.get(path, whole)
        if value != whole and not (type(whole) is type(value) is int and to_full.grows(value, whole)):
            return Reason(f"{name_of(path, 'output')} depends on the number of rows, and not as a sum does")
    return None
