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

_MEAN_REDUCTION = 1  # `reduction="mean"`, as torch's operators get it
_FASTER_THAN_A_SUM = 1.2


def likeliest_rule(runner: Runner, small: Run, large: Run, batch: Batch, sizes: Sizes) -> Rule:
    """The values alone would mislead: from two rows to three, a mean contrastive loss grows as a sum does."""
    if not _ends_in_means(small, large) and _grows_like_a_sum(runner, small, large, batch, sizes):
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


def _grows_like_a_sum(runner: Runner, small: Run, large: Run, batch: Batch, sizes: Sizes) -> bool:
    """Or faster, as a sum over pairs of rows does."""
    if batch.splitter.split is None:
        whole, parts = loss_of(large), [loss_of(small) / sizes.small] * sizes.large
    else:  # its rows are no copies, so how the loss grows with them says nothing
        few = batch.copies_of(0, 3 * batch.min_rows)
        whole, *parts = (loss_of(runner.run(each)) for each in (few, *few.split(batch.min_rows)))
    total = sum(parts)
    is_faster = whole > _FASTER_THAN_A_SUM * total > 0
    return sum(map(bool, parts)) > 1 and (is_faster or math.isclose(whole, total, rel_tol=0.05))


def loss_of(run: Run) -> float:
    """Zero if it has no value, as in a run on fake tensors."""
    return float(run.loss) if type(run.loss) is Tensor else 0.0
