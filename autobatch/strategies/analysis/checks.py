"""Checks that need no list of operators: different rows must give the same together as apart."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autobatch.data.costliest import cost_of, extents_of
from autobatch.data.joining import are_equal
from autobatch.data.micro_batches import Batch
from autobatch.data.padding import lengths_of
from autobatch.data.structure import children, is_array
from autobatch.errors import InvalidArgumentError
from autobatch.state.arrays import is_ndarray
from autobatch.step.base import Step
from autobatch.strategies.analysis.metrics import fresh_metrics
from autobatch.strategies.analysis.runs import Run, Runner
from autobatch.strategies.analysis.values import Evidence, Reason
from autobatch.strategies.errors import NotExact
from autobatch.strategies.joining import Joiner, Rule
from autobatch.strategies.observer import Observer

# The parts are back-propagated at another scale than the whole, which shows a hook that clips or normalises.
_PARTS_SCALE = 64.0
_MOST_ROWS_MEASURED = 256
_BEYOND_ROUNDING = 4  # times the tolerance. In bfloat16, up to one comparison in a hundred is just outside it.
_UNCHECKED = Reason(
    "there was no memory to check what the step does outside torch's own operators", False, Evidence.NO_RESULT
)


def rows_to_compare(batch: Batch, size: int, row: int, count: int, may_sort: bool) -> list[Batch]:
    """Small batches of different rows: the costliest with the cheapest, where they differ."""
    if batch.splitter.split is not None:
        return batch.split(2 * size)[:count]
    measured = batch.complete_rows()[:: batch.rows // _MOST_ROWS_MEASURED + 1]
    order = sorted(measured, key=lambda each: each != row)
    if batch.layout and not batch.layout.is_rectangular(batch.inputs):
        order.sort(key=lambda each: cost_of(extents_of(batch.take([each]).data)))
    pairs = [(order[index % len(order)], order[-1 - index % len(order)]) for index in range(count)]
    pairs += [pairs[0][::-1]] if may_sort else []  # code that sorts the rows changes nothing in one of the two orders
    return [batch.take([one] * size + [other] * size) for one, other in pairs]


def compare_with_parts(
    runner: Runner,
    step: Step,
    whole: Batch,
    size: int,
    rules: tuple[Rule, Rule],
    *,
    with_gradients: bool,
    must_run: bool,
    is_strict: bool = False,
) -> Reason | None:
    """Why the rows of `whole` give something else than they do in parts of this size, if they do.

    In low precision, rounding may change which score is the highest. Whole numbers must then agree only if `is_strict`.
    """
    loss_rule, output_rule = rules
    denominators = loss_rule.denominators | output_rule.all_denominators()
    observer = Observer(None, denominators, output_rule.all_origins(), has_wrappers=False)
    parts = whole.split(size)
    scale, parts_scale = (1.0, _PARTS_SCALE) if with_gradients else (None, None)
    with fresh_metrics(runner.inventory) as states_together:
        together = runner.run(whole, backward_scale=scale)
    with fresh_metrics(runner.inventory) as states_apart:
        apart = [runner.run(part, backward_scale=parts_scale, watch=observer.watching) for part in parts]
    from_zero = [runner.run(whole, backward_scale=0)] if with_gradients else []
    if failed := next((run for run in (together, *apart, *from_zero) if not run.is_finished or run.error), None):
        if failed.is_out_of_memory or failed is together:
            return _UNCHECKED if must_run or with_gradients else None
        return Reason(f"on {size} of its rows the step raised {failed.error}", evidence=Evidence.NO_RESULT)
    if names := together.changed_in_backward:
        return Reason(f"its backward pass changes {names[0]}, which must happen once for each batch")
    if any(_has_gradient(run, where_finite_in=together) for run in from_zero):
        return Reason("backward adds a gradient of its own, which each micro-batch would add again")
    for (name, state), (_, other) in zip(states_together, states_apart, strict=True):
        if not agree(state, other, _tolerance(together)):
            text = f"{name} would be updated with each micro-batch's value, and not with the whole batch's"
            return Reason(text, evidence=Evidence.SLIGHT_DIFFERENCE)
    joiner = Joiner([part.rows for part in parts], observer.readings, pad_value=step.pad_value)

    def what_differs(tolerance: float, *, is_strict: bool) -> str | None:
        if together.loss is not None and not _losses_agree(
            together, apart, step.shares(parts) or _shares(joiner, loss_rule), tolerance
        ):
            return "another loss or gradient"
        if step.join is None and not step.has_weight:
            joined = joiner.join([run.output for run in apart], output_rule)
            if not agree(together.output, joined, tolerance, output_rule, is_strict=is_strict):
                return "other outputs"
        return None

    try:
        if not (what := what_differs(tolerance := _tolerance(together), is_strict=is_strict)):
            return None
        is_large = what_differs(_BEYOND_ROUNDING * tolerance, is_strict=False)
    except (NotExact, InvalidArgumentError) as problem:
        return Reason(str(problem), evidence=Evidence.NO_RESULT)
    evidence = Evidence.LARGE_DIFFERENCE if is_large else Evidence.SLIGHT_DIFFERENCE
    return Reason(f"rows give {what} together than they do apart", evidence=evidence)


def disturbs_earlier_gradients(runner: Runner, step: Step, batch: Batch) -> Reason | None:
    """Backward code may assign to `.grad` or scale it, which runs that start without gradients do not show."""
    if not step.model.defers_all_syncs():  # then each micro-batch's gradient is made apart, and reduced
        return None
    with step.model.deferred_sync():
        run = runner.run(batch, backward_scale=0, is_second_pass=True)
    if run.gradients is None or run.earlier_gradients is None:
        return None
    before, after = run.earlier_gradients[:-1], run.gradients[:-1]
    is_changed = ((before != after) & before.isfinite() & after.isfinite()).any()
    return Reason("its backward pass changes the gradients that an earlier micro-batch left") if is_changed else None


def ignores_padding(runner: Runner, step: Step, batch: Batch, size: int, rules: tuple[Rule, Rule]) -> bool:
    """Whether the shortest row is seen to count for the same without its padding as it does beside the longest."""
    if batch.layout is None or len(lengths := lengths_of(batch.data) or ()) != batch.rows:
        return False
    pair = batch.take([lengths.index(max(lengths))] * size + [lengths.index(min(lengths))] * size)
    pair.is_grouped = True
    longest, shortest = pair.split(size)
    is_trimmed = shortest.cost < longest.cost
    return is_trimmed and not compare_with_parts(runner, step, pair, size, rules, with_gradients=True, must_run=True)


def _shares(joiner: Joiner, rule: Rule) -> list[float]:
    return [1.0] * len(joiner.rows) if rule.how == "sum" else joiner.weights(rule)


def _losses_agree(together: Run, apart: list[Run], shares: list[float], tolerance: float) -> bool:
    counted: list[tuple[Any, float]] = [(run, share) for run, share in zip(apart, shares, strict=True) if share]
    if not agree(together.loss, sum(run.loss * share for run, share in counted), tolerance):
        return False
    if together.gradients is None:
        return True
    is_known = together.gradients.isfinite()
    magnitudes = together.gradients.abs().where(is_known, 0).amax(1, keepdim=True)
    differences = (together.gradients - sum(run.gradients * share for run, share in counted)).abs()
    # Each parameter is judged at its own scale, down to where its gradient may be nothing but the others' rounding.
    allowed = tolerance * (magnitudes + tolerance * magnitudes.max())
    return bool((differences <= allowed)[is_known].all())


def _has_gradient(run: Run, *, where_finite_in: Run) -> bool:
    if run.gradients is None or where_finite_in.gradients is None:
        return False
    return bool(run.gradients[where_finite_in.gradients.isfinite()].any())


def _tolerance(run: Run) -> float:
    dtypes = {ref.dtype for op in run.trace.ops for ref in op.outputs}
    if dtypes & {torch.float16, torch.bfloat16}:
        return 5e-2
    return 1e-2 if torch.cuda.is_initialized() else 1e-3  # convolutions there round to TensorFloat-32


def agree(whole: Any, joined: Any, tolerance: float, rule: Rule | None = None, *, is_strict: bool = False) -> bool:
    if rule is not None and rule.how in ("none", "guess"):
        return True
    if (entries := children(whole)) is not None:
        others, fields = children(joined) or {}, rule.fields if rule else {}
        return entries.keys() == others.keys() and all(
            agree(entries[k], others[k], tolerance, fields.get(k), is_strict=is_strict) for k in entries
        )
    if not (isinstance(whole, float) or is_array(whole)):
        return whole is joined or are_equal(whole, joined)
    if not isinstance(whole, float | Tensor) and whole.dtype.kind not in "biuf":  # torch cannot hold strings or dates
        return is_array(joined) and are_equal(whole.tolist(), joined.tolist())
    a, b = _as_tensor(whole), _as_tensor(joined)
    if a.shape != b.shape:
        return False
    if a.is_complex():
        a, b = (torch.view_as_real(each.resolve_conj()) for each in (a, b))
    if not (a.is_floating_point() and a.numel()):
        return a.equal(b) or (tolerance > 1e-3 and not is_strict)
    is_known: Tensor = a.isfinite()  # where the whole batch's value is not a number, there is nothing to compare
    a, b = a[is_known].double(), b[is_known].double()
    return not a.numel() or bool((a - b).abs().max() <= tolerance * a.abs().max() + 1e-6)


def _as_tensor(value: Any) -> Tensor:
    """torch takes no array with negative strides or another byte order, and compares no sparse tensors."""
    return torch.as_tensor(value.astype(value.dtype.newbyteorder("=")) if is_ndarray(value) else value).cpu().to_dense()
