"""What the traces of a few rows say about a step: whether it can be split, and how its results are then joined."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from autobatch.data.layouts import Layout
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path, is_array, leaves, name_of_input
from autobatch.state.saved import SavedState
from autobatch.step.base import Step
from autobatch.strategies.analysis import operators
from autobatch.strategies.analysis.backward import hooks_on_weights
from autobatch.strategies.analysis.checks import compare_with_parts, disturbs_earlier_gradients, rows_to_compare
from autobatch.strategies.analysis.chunkable import (
    CallKey,
    Chunking,
    Signature,
    bytes_by_rows,
    find_chunkable,
    works_on_models_outputs,
)
from autobatch.strategies.analysis.dataflow import Dataflow
from autobatch.strategies.analysis.likeliest_rule import has_found_nothing, likeliest_rule
from autobatch.strategies.analysis.metrics import branch_in_used_metric
from autobatch.strategies.analysis.other_rows import pairs_to_try
from autobatch.strategies.analysis.outputs import OutputReader
from autobatch.strategies.analysis.pair import Sizes
from autobatch.strategies.analysis.records import Op, Ref
from autobatch.strategies.analysis.runs import Run, Runner
from autobatch.strategies.analysis.unseen_code import differs_only_together
from autobatch.strategies.analysis.values import SHARED, Denominator, Evidence, Kind, Reason
from autobatch.strategies.analysis.writers import draws_outside_torch, modules_that_write
from autobatch.strategies.expected import Expected, axes_of, forms_of, numbers_of, places_of, row_axes_of
from autobatch.strategies.joining import Rule
from autobatch.strategies.unused import unused_operators
from autobatch.strategies.unwatched import modules_without

_REDUCED = (Kind.SUM, Kind.COUNT, Kind.MAX, Kind.MIN)
_LITTLE = 0.1


@dataclass
class Analysis:
    """What is known about a step. If there is no `reason`, gradient accumulation gives the whole batch's result."""

    layout: Layout | None
    reason: Reason | None
    loss: Rule = field(default_factory=lambda: Rule("guess"))
    output: Rule = field(default_factory=lambda: Rule("guess"))
    expected: Expected | None = None
    chunkable: Callable[[], dict[nn.Module, dict[Signature, Chunking]]] = dict
    mixing: Callable[[], dict[CallKey, Reason]] = dict  # why chunks could change these calls' outputs
    unreached: Callable[[], set[nn.Module]] = set  # modules whose outputs are not computed from the rows
    has_chunked: bool = False  # whether a batch has run in chunks by this analysis
    runs_longer_calls_whole: bool = False  # because no analysed row has given a module an input as long as theirs
    backward_code: set[str] | None = None  # as the first batch that was accumulated by this analysis showed it
    bytes_in_chunk: Callable[[int], float] = float  # of this many rows
    bytes_outside_chunks: Callable[[int], float] = float  # for a batch of this many rows, in the loss above all
    min_rows: int = 1
    max_rows: float = math.inf  # a batch with more may run code that was not seen
    runs_eagerly: bool = False  # because a denominator or a branch would be hidden in compiled code
    has_finished: bool = False  # whether the step ran to its end on a few rows of this layout
    is_out_of_memory: bool = False
    saves_little: bool = False  # because nearly all the work is on entries of the batch that stay whole
    fills_a_mask: bool = False  # so another batch's items may belong to its rows in another way
    changes_state: bool = False
    has_found_nothing: bool = False  # such as pairs or boxes, in the rows that were tried
    is_of_first_call: bool = False  # which does something to the whole batch that later calls will not
    ignores_padding: bool = False
    hidden_write: Path | None = None
    row_numbers: Path | None = None  # an entry that stays whole, and would name the wrong rows of a micro-batch
    operators: int = 0
    # What could not be followed outside the model, although a few rows gave the same outputs together as apart.
    doubt: Reason | None = None
    tries_chunks_first: bool = False  # because of that, until they turn out not to fit
    # Values outside torch that were the same in all rows, and so showed nothing.
    unvaried: frozenset[Path] = frozenset()

    def denominators(self) -> frozenset[Denominator]:
        """Those of the loss and of every output."""
        return self.loss.denominators | self.output.all_denominators()

    def for_inexact_split(self) -> Analysis:
        """A loss that has found nothing to count looks like a sum or a constant, but is likely to be a mean."""
        is_in_doubt = self.has_found_nothing and self.loss.how in ("sum", "same")
        return replace(self, loss=Rule("guess"), output=Rule("guess")) if is_in_doubt else self


def is_users_word(step: Step, batch: Batch) -> bool:
    return step.has_weight or step.join is not None or batch.splitter.split is not None


def reason_for_error(error: str, sizes: Sizes) -> Reason:
    return Reason(f"on {sizes.small} or {sizes.large} rows it raised {error}", False, Evidence.NO_RESULT)


def judge(
    runner: Runner, step: Step, batch: Batch, state: SavedState, runs: list[Run], row: int, sizes: Sizes
) -> Analysis:
    """Follow the rows through the runs, and check the result on different rows. It empties `runs` to make room."""
    first, small, large = runs
    is_fake = large.trace.runner.is_fake
    changed = {
        module for run in runs for module, found in run.changes.items() if run is not first or any(r for _, r in found)
    }
    few = batch.copies_of(row, sizes.small)
    draws = draws_outside_torch(runner, few, small)
    writers = modules_that_write(runner, few, state, changed, is_fake=is_fake, with_draws=draws)
    stateful = set(map(id, (*changed, *writers)))
    has_wrappers = bool(step.model.wrappers)
    chunkable = cache(
        lambda: find_chunkable(traces[0], traces[1], traces[2], sizes, stateful, has_wrappers=has_wrappers)
    )
    traces = [run.trace for run in runs]
    if not (small.is_finished and large.is_finished):
        error = small.error or large.error
        reason = reason_for_error(error, sizes) if error else Reason("it makes its own updates", False)
        return Analysis(batch.layout, reason, chunkable=chunkable, has_finished=error is None)
    analysis, reader = _read(runner, small, large, batch, sizes)
    for position in large.trace.seeded(first.trace, small.trace)[:1]:
        site = large.trace.ops[position].key[0]
        reader.reasons.append(Reason(f"it seeds the generator at {site}, so each micro-batch would get the same noise"))
    if draws:
        reader.reasons.append(
            Reason("it draws from Python's or NumPy's generator, and the value may apply to all rows")
        )
    analysis.chunkable, analysis.has_finished, analysis.hidden_write = chunkable, True, large.hidden_write
    held = cache(lambda rows, **where: bytes_by_rows(chunkable(), traces[1], traces[2], sizes, rows, **where))
    analysis.bytes_in_chunk = partial(held, in_chunks=True)
    analysis.bytes_outside_chunks = partial(held, in_chunks=False)
    has_hooks, has_later_hooks = hooks_on_weights(
        state.parameters(), with_nodes=step.is_training and not step.model.is_sharded
    )
    changes = _state_reasons(step, runs, state, has_later_hooks=has_later_hooks)
    doubts, analysis.operators = [*changes, *reader.reasons], len(large.trace.ops)
    analysis.saves_little = _saves_little(small, large, sizes, batch.rows)
    if not _reaches_the_model(small, large):
        return replace(
            analysis, reason=Reason("what could be split does not reach the model", False), has_finished=False
        )
    analysis.changes_state = bool(changes)
    if analysis.expected is not None:
        first_time_only = places_of(first.trace.ops) - places_of(large.trace.ops)
        analysis.expected = replace(analysis.expected, first_time_only=first_time_only)
    # The user's word, and outputs that are one to a row, need only agree in value.
    is_users = is_users_word(step, batch)
    is_by_value = is_users or (large.loss is None and reader.is_per_row)
    binding = [
        *changes,
        *(r for r in reader.reasons if not is_by_value or (r.is_certain and not is_users)),
    ]
    if binding or not step.is_atomic:
        analysis.reason = min(
            binding, key=lambda reason: not reason.is_certain, default=Reason("it makes its own updates")
        )
        return analysis
    with_gradients = large.loss is not None and (large.has_custom_backward or has_hooks)
    size, rules = max(batch.splitter.multiple_of, analysis.min_rows), (analysis.loss, analysis.output)
    is_from_python = any(each.is_from_python for each in analysis.denominators())
    pairs = pairs_to_try(batch, analysis.expected, has_doubts=bool(doubts), divides_by_a_number=is_from_python)
    analysis.unvaried = pairs.unvaried
    is_strict = bool(doubts) and not is_users and works_on_models_outputs(large.trace, chunkable())
    analysis.tries_chunks_first = is_strict and bool(chunkable())
    analysis.doubt = None if is_users else reader.made_outside or (doubts[0] if is_strict else None)
    may_sort = bool(doubts) or any(type(op.result) is list or is_array(op.result) for op in large.trace.ops)
    del runs[:], first, small, large, few
    compared = (
        rows_to_compare(batch, size, row, 2 if doubts else 1, may_sort)
        if not is_fake or doubts or with_gradients
        else []
    )
    for one, other in pairs.for_results:
        compared += [batch.take([a] * size + [b] * size) for a, b in ((one, other), (other, one))]
    for rows in compared:
        problem = compare_with_parts(
            runner, step, rows, size, rules, with_gradients=with_gradients, must_run=bool(doubts), is_strict=is_strict
        )
        if problem is not None:
            analysis.reason = problem._replace(text=doubts[0].text) if doubts and problem.is_certain else problem
            break
    if with_gradients and compared and analysis.reason is None:
        analysis.reason = disturbs_earlier_gradients(runner, step, compared[0])
    expected = analysis.expected = None if doubts else analysis.expected
    for one, other in pairs.for_code:
        if expected is not None and analysis.reason is None and not is_users:
            both = batch.take([one] * sizes.small + [other] * sizes.small)  # pairs that match, and pairs that do not
            analysis.reason = differs_only_together(runner, both, traces[2], expected, is_fake=is_fake)
    return analysis


def _read(runner: Runner, small: Run, large: Run, batch: Batch, sizes: Sizes) -> tuple[Analysis, OutputReader]:
    flow = Dataflow(small.trace, large.trace, sizes)
    _mark_inputs(flow, small, large, batch)
    misalignment = flow.follow(small.trace.ops, large.trace.ops)
    is_all_tensors = all(isinstance(leaf, torch.Tensor) for leaf in batch.leaves_that_may_vary())
    reader = OutputReader(flow, misalignment, is_batch_all_tensors=is_all_tensors)
    analysis = Analysis(batch.layout, None, Rule("same"))
    if large.loss_ref is not None:
        analysis.loss = reader.rule_for(small.loss_ref, large.loss_ref)
        if analysis.loss.how in ("max", "min"):
            reader.reasons.append(Reason("the loss is the largest or smallest of the rows' losses"))
        if analysis.loss.how not in ("mean", "sum", "same"):
            analysis.loss = likeliest_rule(runner, small, large, batch, sizes)
    analysis.output = reader.rule_for(small.described_output, large.described_output)
    denominators = analysis.denominators()
    explained = {each.counted.key for each in denominators}
    for pair in flow.exports:  # Python may compare a count with anything, and a part's count is not the whole's
        value, is_explained = pair.inputs[0].value, pair.large.key in explained or id(pair) in reader.returned_exports
        is_count = value.kind is Kind.SUM and not (value.denominators or pair.inputs[0].ref.requires_grad)
        if is_count and not is_explained and not isinstance(pair.large.result, bool):
            reader.reasons.append(Reason(f"a count over the batch leaves torch at {pair.large.key[0]}", False))
    reader.reasons += filter(None, (misalignment, flow.branch, flow.exported_draw))
    reader.reasons += filter(None, (flow.reappearing_export(), flow.caught_error(), branch_in_used_metric(large.trace)))
    if any(each.is_from_python for each in denominators):
        reader.reasons += flow.mixed_counts
    ops = large.trace.ops
    analysis.fills_a_mask = flow.fills_a_mask(ops)
    hidden = {op.key for op in ops if op.is_compiled}
    needed = [each.divisor.key for each in denominators if not each.is_by_rows] + [
        each.large.key for each in flow.exports
    ]
    analysis.runs_eagerly = not hidden.isdisjoint(needed)
    skips = bool(hidden) and not analysis.runs_eagerly
    is_blind = all(op.key[0].is_harmless or (op.outputs and op.name not in operators.SHAPED_BY_VALUES) for op in ops)
    analysis.has_found_nothing = not is_blind and has_found_nothing(large)
    unwatched = modules_without(large.trace, explained | {each.divisor.key for each in denominators})
    places = places_of(ops, skips_compiled_code=skips)
    unreturned = (pair.large for pair in flow.exports if id(pair) not in reader.returned_exports)
    choices = frozenset(op.key for op in unreturned if _gives_a_whole_number(op)) - explained
    unused = unused_operators(ops, flow.values, [large.loss_ref] if large.loss_ref else large.trace.returned)
    reducing = (op for op in ops if op.outputs and flow.values.get(op.outputs[0].id, SHARED).kind in _REDUCED)
    is_rectangular = is_all_tensors and batch.layout is not None and batch.layout.is_rectangular(batch.inputs)
    can_count_rows = not is_rectangular or any(pair.inputs[0].value.kind is Kind.ROWS for pair in flow.exports)
    dividing = {part.key[:2] for each in denominators if not each.is_by_rows for part in (each.divisor, each.counted)}
    analysis.expected = Expected(
        places,
        first_time_only=frozenset(),
        varying=flow.varying(),
        axes=axes_of(ops),
        skips_compiled_code=skips,
        is_blind_to_values=is_blind,
        can_count_rows=can_count_rows,
        without_denominators=tuple(unwatched),
        choices=choices,
        empty=frozenset(op.key for op in ops if op.name in operators.SHAPED_BY_VALUES and 0 in op.outputs[0].shape),
        unused=unused,
        reductions=forms_of(reducing, skips_compiled_code=skips),
        means={op.key[:2]: op.key[2] for op in ops if op.key[:2] in dividing},
        numbers={} if is_blind and is_rectangular else numbers_of(large.trace, flow.varying()),
        row_axes={} if batch.splitter.split else row_axes_of(ops, flow.values, sizes.large),
    )
    # A single row would lose its row axis, or have no variance.
    analysis.min_rows = 1 + any(
        (op.name.startswith("squeeze") and _may_squeeze(op, sizes.large))
        or ("batch_norm" in op.name and op.arguments.get("training"))
        for op in ops
    )
    return analysis, reader


def _gives_a_whole_number(op: Op) -> bool:
    """Or a flag. The operator behind `int(tensor)` may give a float."""
    return isinstance(op.result, int) or (op.function or [None])[0] in ("__int__", "__bool__")


def _may_squeeze(op: Op, rows: int) -> bool:
    shape, dims = op.arguments["self"].shape, op.arguments.get("dim")
    return dims is None or any(shape and shape[dim] == rows for dim in ([dims] if isinstance(dims, int) else dims))


def _reaches_the_model(small: Run, large: Run) -> bool:
    """A split of nothing but, say, an unused mask is exact, and saves nothing."""
    few, more = (_elements_made(run, lambda ref: ref.requires_grad) for run in (small, large))
    return more > few or not more


def _saves_little(small: Run, large: Run, sizes: Sizes, rows: int) -> bool:
    """As when the boxes of all images are split, and the images are not."""
    few, more = (_elements_made(run, run.trace.is_from_batch) for run in (small, large))
    of_each_row = (more - few) / (sizes.large - sizes.small)
    return rows * of_each_row < _LITTLE * (more - sizes.large * of_each_row)


def _elements_made(run: Run, counts: Callable[[Ref], bool]) -> int:
    """By the operators that have an input which counts."""
    ops = (op for op in run.trace.ops if any(counts(ref) for _, ref in op.inputs()))
    return sum(math.prod(ref.shape) for op in ops for ref in op.outputs)


def _mark_inputs(flow: Dataflow, small: Run, large: Run, batch: Batch) -> None:
    whole = dict(leaves((batch.data, batch.args, batch.kwargs)))
    for path, tensors in large.inputs.items():
        if (row := batch.row_of_item(path)) is not None:
            flow.row_of_item.update({ref.id: row for ref, _ in tensors})
        for (small_ref, _), (ref, tensor) in zip(small.inputs.get(path, ()), tensors, strict=False):
            if row is not None or (value := flow.rows_value(small_ref, ref)).kind is not Kind.ROWS:
                continue
            is_object = not isinstance(whole.get(path), torch.Tensor)
            if isinstance(whole.get(path), PackedSequence) and tensor is tensors[0][1]:  # time step by time step
                rows = range(flow.sizes.large)
                value = replace(value, owners=tuple((row, 1) for row in rows) * (len(tensor) // len(rows)))
            elif is_object and not tensor.is_floating_point():  # a batch of graphs numbers its nodes throughout
                blocks = tensor.cpu().chunk(flow.sizes.large, value.axis)
                value = replace(value, is_positional=not blocks[0].equal(blocks[-1]))
            flow.values[ref.id] = replace(
                value, is_ragged=is_object or bool(batch.layout and path in batch.layout.ragged)
            )


def _state_reasons(step: Step, runs: list[Run], state: SavedState, *, has_later_hooks: bool) -> list[Reason]:
    names = [
        name for run in runs for found in run.changes.values() for name, rows in found if rows or run is not runs[0]
    ]
    names += state.changed_results() + [name_of_input(run.assigned) for run in runs if run.assigned]
    reasons = [Reason(f"it changes {name}, which must happen once for each batch") for name in names]
    for run in runs:
        if (site := run.trace.gradient_use) is not None and step.is_atomic:
            reasons.append(Reason(f"the code at {site} clears or reads gradients, as zero_grad() does"))
        ops = [run.trace.ops[position] for position in run.trace.finished_writes()]
        for op in ops:
            what = (
                "takes statistics of the whole batch"
                if "batch_norm" in op.name
                else "changes a tensor that outlives the step"
            )
            reasons.append(Reason(f"`{op.name}` at {op.key[0]} {what}"))
    if has_later_hooks:
        reasons.append(
            Reason("a hook runs whenever a gradient has been accumulated, which must be once for each batch")
        )
    if step.is_training and step.model.has_own_hook_on_each_micro_batch():
        reasons.append(
            Reason("a communication hook would get each micro-batch's gradient, rather than their sum", False)
        )
    return sorted(reasons, key=lambda reason: "statistics" not in reason.text)
