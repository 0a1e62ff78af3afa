"""The analysis from start to finish: find the rows, follow them, and check the result on different rows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache, partial
from itertools import islice

from torch import nn

from autobatch.data.candidates import candidates
from autobatch.data.layouts import Layout
from autobatch.data.micro_batches import Batch
from autobatch.recovery.attempt import retry_once
from autobatch.recovery.oom import is_oom
from autobatch.state.saved import SavedState
from autobatch.step.base import Step
from autobatch.strategies.analysis.checks import ignores_padding
from autobatch.strategies.analysis.chunkable import find_mixing, modules_unreached_by
from autobatch.strategies.analysis.first_call import FirstCall
from autobatch.strategies.analysis.full_size import (
    Dependence,
    compare_with_full_size,
    rows_at_full_size,
    rows_vouched_for,
)
from autobatch.strategies.analysis.judge import Analysis, is_users_word, judge, reason_for_error
from autobatch.strategies.analysis.layout_choice import best_of, is_hopeless, rules_out
from autobatch.strategies.analysis.pair import Sizes
from autobatch.strategies.analysis.runs import Run, Runner
from autobatch.strategies.analysis.unseen_code import differs_only_together
from autobatch.strategies.analysis.values import Evidence, Reason

_MOST_LAYOUTS, _MOST_ROWS_TRIED = 64, 4


def analyse(step: Step, batch: Batch, state: SavedState, first_row: int, first_layouts: Sequence[Layout]) -> Analysis:
    """Try the likeliest layouts until one is seen to be right. The caller restores `state` afterwards."""
    if batch.splitter.split is not None:
        return _try_layout(step, batch, state, first_row)
    for layout in first_layouts:
        if (analysis := _try_layout(step, batch.with_layout(layout), state, first_row)).reason is None:
            return analysis
        state.restore(all_variables=True)
    tried: list[Analysis] = []
    for layout in islice(candidates(batch.inputs), _MOST_LAYOUTS):
        if any(rules_out(each, layout, batch) for each in tried):
            continue
        tried.append(last := _try_layout(step, batch.with_layout(layout), state, first_row))
        # The user's weights are for the rows that the batch seems to have.
        if (last.reason is None and not last.saves_little) or (step.has_weight and last.has_finished):
            return last
        if is_hopeless(step, tried):
            break
        state.restore(all_variables=True)
    best = best_of(step, tried)
    if best.reason is not None and best.layout is not None:
        best.row_numbers = best.layout.row_numbers_left_whole(batch.inputs, batch.with_layout(best.layout).rows)
    return best


def _try_layout(step: Step, batch: Batch, state: SavedState, first_row: int) -> Analysis:
    """The analysis needs a little memory of its own, outside the step, and that may run out too."""
    try:
        return retry_once(lambda: _analyse_layout(step, batch, state, first_row), lambda: _make_room(step, state))
    except Exception as error:
        if not is_oom(error):
            raise
    _make_room(step, state)
    return _out_of_memory(batch)


def _make_room(step: Step, state: SavedState) -> None:
    state.restore(all_variables=True)
    step.model.memory.release()


def _out_of_memory(batch: Batch) -> Analysis:
    reason = Reason("there was no memory to see what the step does with two rows", False, Evidence.NO_RESULT)
    return Analysis(batch.layout, reason, is_out_of_memory=True)


def _analyse_layout(step: Step, batch: Batch, state: SavedState, first_row: int) -> Analysis:
    if batch.rows < 2:
        return Analysis(batch.layout, Reason("the batch has only one row", False))
    runner, unit, errors = Runner(step, state), batch.splitter.multiple_of, []
    # With too little memory for three rows, only their shapes are worked out. A step may also refuse them itself.
    for sizes, is_fake in (
        (Sizes(2 * unit, 3 * unit), False),
        (Sizes(2 * unit, 3 * unit), True),
        (Sizes(unit, 2 * unit), False),
    ):
        if batch.splitter.split is not None and sizes.large > batch.rows:
            continue
        runs, row = _trace(runner, batch, sizes, is_fake, first_row)
        lacks_values = is_fake and any(run.error or run.trace.runner.has_made_up_mask for run in runs)
        if not (lacks_values or any(run.is_out_of_memory for run in runs)):
            break
        if not is_fake and sizes.small > unit:
            errors = [reason_for_error(run.error, sizes) for run in runs if run.error and not run.is_out_of_memory]
        _make_room(step, state)
    else:  # two of an image's channels raise an error, and all three are the whole batch
        return Analysis(batch.layout, errors[0]) if errors else _out_of_memory(batch)
    small, large, outputs = runs[1].trace, runs[2].trace, runs[2].plain_outputs()
    has_raised, first_call = bool(runs[2].error), FirstCall(runs[0], runs[2], state)
    rows = [ref for path, tensors in runs[2].inputs.items() if batch.holds_rows(path) for ref, _ in tensors]
    analysis = judge(runner, step, batch, state, runs, row, sizes)
    analysis.unreached = cache(partial(modules_unreached_by, large, rows))
    if analysis.reason is None and first_call.have_results_changed_again():  # only clearing them once would be harmless
        analysis.reason = Reason("it uses up stored values, which must happen once for each batch")
    first_call.forget_what_has_changed_again()
    if has_raised and not analysis.chunkable():
        analysis.mixing = partial(find_mixing, small, large, sizes, Dependence())
        return analysis
    # This comes late, because a cache of the step's may be left holding fake tensors.
    dependence = compare_with_full_size(runner, batch, row, sizes, small, large, outputs)
    analysis.max_rows = rows_vouched_for(batch)
    _never_chunk(analysis, dependence.modules)
    analysis.mixing = partial(find_mixing, small, large, sizes, dependence)
    if analysis.reason is None and analysis.expected is not None and not is_users_word(step, batch):
        analysis.reason = dependence.reason
        if analysis.reason is None and analysis.expected.sees_values:
            all_rows = batch.take(slice(0, rows_at_full_size(batch)))
            analysis.reason = differs_only_together(runner, all_rows, large, analysis.expected, is_fake=True)
    if (modules := first_call.modules_if_it_matters(runner, batch, row, sizes)) is not None:
        analysis.is_of_first_call = analysis.changes_state = True
        analysis.reason = analysis.reason or Reason("its first call sets up state, or differs from the next")
        _never_chunk(analysis, modules)
    if analysis.reason is None and step.may_group_by_length and analysis.output.how in ("sum", "mean"):
        size, rules = max(unit, analysis.min_rows), (analysis.loss, analysis.output)
        analysis.ignores_padding = ignores_padding(runner, step, batch, size, rules)
    return analysis


def _never_chunk(analysis: Analysis, modules: Collection[nn.Module]) -> None:
    chunkable = analysis.chunkable
    analysis.chunkable = lambda: {key: ways for key, ways in chunkable().items() if key not in modules}


def _trace(runner: Runner, batch: Batch, sizes: Sizes, is_fake: bool, first_row: int) -> tuple[list[Run], int]:
    """A first run, which may fill caches, and the two to compare. Rows in which nothing counts are passed over."""
    rows = batch.complete_rows()
    stride = max(len(rows) // _MOST_ROWS_TRIED, 1)
    for row in [rows[(first_row + stride * index) % len(rows)] for index in range(min(_MOST_ROWS_TRIED, len(rows)))]:
        first = runner.run(batch.copies_of(row, sizes.small), is_fake=is_fake, draws_first=True)
        is_empty = any(
            0 in ref.shape for op in first.trace.ops if op.name in ("index", "masked_select") for ref in op.outputs
        )
        if first.is_out_of_memory:
            return [first], row
        if not is_empty and not (first.error or "").startswith("ZeroDivision"):
            break
    if first.error and not first.trace.ops:
        return [first] * 3, row
    return [first, *(runner.run(batch.copies_of(row, count), is_fake=is_fake) for count in sizes)], row
