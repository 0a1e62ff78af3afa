"""How to weight a loss that is not known to add up, if it has to be split all the same."""

from __future__ import annotations

import math

from torch import Tensor

from autobatch.data.micro_batches import Batch
from autobatch.strategies.analysis.pair import Sizes
from autobatch.strategies.analysis.records import Op, Ref
from autobatch.strategies.analysis.runs import Run, Runner
from autobatch.strategies.analysis.values import Denominator, Reading
from autobatch.strategies.joining import Rule

_REDUCTIONS = {1: "mean", 2: "sum"}  # `reduction=`, as torch's losses get it
_FASTER_THAN_A_SUM = 1.2


def likeliest_rule(runner: Runner, small: Run, large: Run, batch: Batch, sizes: Sizes) -> Rule:
    """The values alone would mislead: from two rows to three, a mean contrastive loss grows as a sum does."""
    reductions = _last_reductions(small, large)
    if reductions != {"mean"} and _is_mostly_a_sum(runner, small, large, batch, sizes, "sum" in reductions):
        return Rule("sum")
    means = [op for op in large.trace.ops if op.name.startswith("nll_loss") and _reduction_of(op) == "mean"]
    readings = [Reading(op.key, "total weight") for op in means[:1]]
    return Rule("mean", denominators=frozenset(Denominator(each, each) for each in readings))


def has_found_nothing(run: Run) -> bool:
    """Whether the loss is zero, as after an early return, or seems divided by `max(1, count)` for a count of zero."""
    has_no_count = any(type(op.result) in (int, float) and op.result == 0 for op in run.trace.ops)
    divisors = (op.arguments["other"] for op in run.trace.ops if op.name.rstrip("_") == "div")
    is_zero = type(run.loss) is Tensor and not run.loss.any()
    return is_zero or (has_no_count and any(type(each) in (int, float) and each == 1 for each in divisors))


def _last_reductions(small: Run, large: Run) -> set[str]:
    """How the terms of the loss lose their rows. Whatever is then divided by a count is a mean."""
    counterparts, found = {op.key: op for op in small.trace.ops}, dict[int, set[str]]()
    for op in large.trace.ops:
        few, name, other = counterparts.get(op.key), op.name.rstrip("_"), op.arguments.get("other")
        if few is None or _shapes_of(few) != _shapes_of(op) or few.fingerprint != op.fingerprint:
            terms = {_reduction_of(op)}
        elif name in ("mul", "div") and isinstance(other, int | float) and other != few.arguments["other"]:
            is_shrinking = (abs(other) > abs(few.arguments["other"])) == (name == "div")
            terms = {"mean" if is_shrinking else "other"}
        elif name == "div" and isinstance(other, Ref) and found.get(other.id, set()) - {"mean"}:
            terms = {"mean"}
        else:
            terms = {each for _, ref in op.inputs() for each in found.get(ref.id, ())}
        found.update({ref.id: terms for ref in op.outputs})
    return found.get(large.loss_ref.id, set()) if large.loss_ref else set()


def _reduction_of(op: Op) -> str:
    """A plain `sum()` is no sure sign, since its terms may have been divided already."""
    return "mean" if op.name == "mean" else _REDUCTIONS.get(op.arguments.get("reduction", 0), "other")


def _shapes_of(op: Op) -> list[object]:
    return [ref.shape for _, ref in op.inputs()]


def _is_mostly_a_sum(runner: Runner, small: Run, large: Run, batch: Batch, sizes: Sizes, has_sum: bool) -> bool:
    """Whether the loss grows with the rows as a sum does, or faster, as a sum over pairs of rows does."""
    if batch.splitter.split is None:
        few, more = _loss_of(small), _loss_of(large)
    else:  # its rows are no copies, so how the loss grows with them says nothing
        sizes = Sizes(batch.min_rows, 3 * batch.min_rows)
        rows = batch.copies_of(0, sizes.large)
        more, *parts = (_loss_of(runner.run(each)) for each in (rows, *rows.split(sizes.small)))
        few = sum(parts) / len(parts) if sum(map(bool, parts)) > 1 else 0.0
    if has_sum:
        # A mean beside it, such as a router's loss, may outweigh a few rows but not the batch. Fake tensors give 0.
        of_each_row = (more - few) / (sizes.large - sizes.small)
        return abs(of_each_row * batch.rows) >= abs(few - of_each_row * sizes.small)
    growth = (more / sizes.large) / (few / sizes.small) if few else 0
    return math.isclose(growth, 1, rel_tol=0.05) or growth > _FASTER_THAN_A_SUM


def _loss_of(run: Run) -> float:
    return float(run.loss) if type(run.loss) is Tensor else 0.0
