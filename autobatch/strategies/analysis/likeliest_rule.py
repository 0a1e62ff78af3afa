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
from autobatch.strategies.unused import used_operators

_MEAN_REDUCTION, _SUM_REDUCTION = 1, 2  # `reduction=`, as torch's operators get it
_BETWEEN_MEAN_AND_SUM, _FASTER_THAN_A_SUM = 5 / 6, 1.2  # from two rows to three, a mean's growth is 2 / 3


def likeliest_rule(runner: Runner, small: Run, large: Run, batch: Batch, sizes: Sizes) -> Rule:
    """The values alone would mislead: from two rows to three, a mean contrastive loss grows as a sum does."""
    if not _ends_in_means(small, large):
        growth = _growth(runner, small, large, batch, sizes)
        if _has_summed_loss(large):  # dropout blurs the growth, and fake tensors show none
            is_sum = growth is None or growth > _BETWEEN_MEAN_AND_SUM
        else:
            is_sum = growth is not None and (math.isclose(growth, 1, rel_tol=0.05) or growth > _FASTER_THAN_A_SUM)
        if is_sum:
            return Rule("sum")
    means = [op for op in large.trace.ops if op.name.startswith("nll_loss") and _takes_mean(op)]
    readings = [Reading(op.key, "total weight") for op in means[:1]]
    return Rule("mean", denominators=frozenset(Denominator(each, each) for each in readings))


def _ends_in_means(small: Run, large: Run) -> bool:
    """Whether each term of the loss loses its rows in a mean, or is then divided by a count."""
    counterparts, is_mean = {op.key: op for op in small.trace.ops}, dict[int, bool]()
    for op in large.trace.ops:
        few, name, other = counterparts.get(op.key), op.name.rstrip("_"), op.arguments.get("other")
        if few is None or _shapes_of(few) != _shapes_of(op):
            terms = [_takes_mean(op)]
        elif name in ("mul", "div") and isinstance(other, int | float) and other != few.arguments["other"]:
            terms = [(abs(other) > abs(few.arguments["other"])) == (name == "div")]
        elif name == "div" and isinstance(other, Ref) and is_mean.get(other.id) is False:
            terms = [True]
        else:
            terms = [is_mean[ref.id] for _, ref in op.inputs() if ref.id in is_mean]
        is_mean.update({ref.id: all(terms) for ref in op.outputs if terms})
    return large.loss_ref is not None and is_mean.get(large.loss_ref.id, False)


def _takes_mean(op: Op) -> bool:
    return op.name == "mean" or op.arguments.get("reduction") == _MEAN_REDUCTION


def _shapes_of(op: Op) -> list[object]:
    return [ref.shape for _, ref in op.inputs()]


def _has_summed_loss(run: Run) -> bool:
    used = used_operators(run.trace.ops, filter(None, [run.loss_ref]))
    return any(op.key in used and op.arguments.get("reduction") == _SUM_REDUCTION for op in run.trace.ops)


def _growth(runner: Runner, small: Run, large: Run, batch: Batch, sizes: Sizes) -> float | None:
    """The loss of a few rows over the sum of their parts' losses, if those show anything."""
    if batch.splitter.split is None:
        whole, parts = _loss_of(large), [_loss_of(small) / sizes.small] * sizes.large
    else:  # its rows are no copies, so how the loss grows with them says nothing
        few = batch.copies_of(0, 3 * batch.min_rows)
        whole, *parts = (_loss_of(runner.run(each)) for each in (few, *few.split(batch.min_rows)))
    total = sum(parts)
    return whole / total if total and sum(map(bool, parts)) > 1 else None


def _loss_of(run: Run) -> float:
    return float(run.loss) if type(run.loss) is Tensor else 0.0
