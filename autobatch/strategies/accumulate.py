"""Gradient accumulation: the step runs once on each micro-batch, and the gradients add up."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import map_leaves, tensor_like
from autobatch.state.saved import SavedState
from autobatch.step.base import Step
from autobatch.strategies.analysis.backward import custom_functions
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.errors import StaleAnalysis
from autobatch.strategies.joining import Joiner, Rule
from autobatch.strategies.observer import Observer
from autobatch.strategies.same_state import FrozenWeights, SameNumbers, SameResults
from autobatch.strategies.shares import Shares, count_first


def run_whole(step: Step, batch: Batch) -> Any:
    """Forward and backward on all rows at once."""
    if not _carries_graph(step, batch):
        return step.forward_backward(batch, float(not batch.is_padding))
    inputs = _DetachedInputs()
    output = step.forward_backward(inputs.of(batch))
    inputs.backward()
    return output


def accumulate(
    step: Step,
    micro_batches: list[Batch],
    analysis: Analysis,
    state: SavedState,
    *,
    is_checked: bool,
    counts_first: bool,
) -> tuple[Any, Shares]:
    """Forward and backward on each micro-batch. Returns the joined output, and how the losses were weighted.

    If `is_checked`, it raises `NotExact` rather than give anything but the whole batch's result.
    """
    observer = Observer(
        analysis.expected if is_checked else None,
        analysis.denominators(),
        analysis.output.all_origins() if is_checked else (),
        has_wrappers=bool(step.model.wrappers),
        may_loop=step.pad_value is not None,
    )
    inputs, outputs, has_graph = _DetachedInputs(), [], _carries_graph(step, micro_batches[0])
    counted = count_first(step, micro_batches, analysis.loss, state) if counts_first else None
    shares = Shares(step, micro_batches, analysis.loss, state, counted, is_checked=is_checked)
    numbers = SameNumbers(state.inventory.modules if is_checked else ())
    repeats, frozen = _Repeats(analysis, state, numbers), FrozenWeights(state.parameters() if is_checked else ())
    unchanged = (numbers, SameResults(state)) if is_checked else ()
    for index, batch in enumerate(micro_batches):
        shares.totals.before_micro_batch(index)
        earlier, next_hook_id = repeats.earlier_like(batch, index), RemovableHandle.next_id
        is_synced = batch is micro_batches[-1] or not step.is_training
        with step.grad_mode(), nullcontext() if is_synced else step.model.deferred_sync():
            observed = observer.watching(batch.rows) if earlier is None else observer.reading_only(earlier)
            with numbers.explaining(), observed:
                output, loss = step.forward_and_loss(inputs.of(batch) if has_graph else batch)
            outputs.append(output)
            if is_checked and not index and loss is not None:
                _check_backward_code(analysis, loss, RemovableHandle.next_id - next_hook_id)
            observer.unused.check(output if loss is None else loss)
            frozen.check(loss)
            for each in unchanged:
                each.check()
            share = shares.next(observer.readings, loss, inputs.leaves())
            step.backward_share(loss, share)
            del loss
    rows = [batch.rows for batch in micro_batches if not batch.is_padding]
    real, readings = len(rows), observer.readings[: len(rows)]
    observer.check_divisors(rows)
    shares.finish(readings)
    inputs.backward()
    joiner = Joiner(rows, readings, shares.used[:real], step.pad_value, is_checked, step.is_training)
    return join(step, outputs[:real], analysis.output, joiner), shares


def join(step: Step, outputs: list[Any], rule: Rule, joiner: Joiner) -> Any:
    if step.join is not None:
        return step.join(outputs)
    return outputs[0] if len(outputs) == 1 else joiner.join(outputs, rule)


def _check_backward_code(analysis: Analysis, loss: Tensor, hooks: int) -> None:
    """A step may switch on an autograd function or a gradient hook later, neither of which needs a new operator."""
    code = {each.__qualname__ for each in custom_functions([loss])} | {f"hook {n + 1}" for n in range(hooks)}
    if analysis.backward_code is None:
        analysis.backward_code = code
    elif added := code - analysis.backward_code:
        raise StaleAnalysis(f"its backward pass has come to run {min(added)}")


def _carries_graph(step: Step, batch: Batch) -> bool:
    return any(tensor.grad_fn is not None for tensor in step.inputs_with_gradients(batch))


class _Repeats:
    """Says which micro-batches need no check, because nothing could make them take another path than an earlier one."""

    def __init__(self, analysis: Analysis, state: SavedState, numbers: SameNumbers) -> None:
        self._is_blind = analysis.expected is not None and analysis.expected.is_blind_to_values
        self._state, self._numbers, self._first_with = state, numbers, dict[object, int]()
        self._positions = state.inventory.generators.positions_outside_torch() if self._is_blind else None

    def earlier_like(self, batch: Batch, index: int) -> int | None:
        if self._is_blind and index == 1:  # a random draw or a counter in Python may decide on the path too
            positions = self._state.inventory.generators.positions_outside_torch()
            self._is_blind = not (
                positions != self._positions or self._numbers.has_moved() or self._state.variables.changes()
            )
        if not self._is_blind:
            return None
        with_rows = batch.leaves_that_may_vary()
        if not all(type(leaf) is Tensor for leaf in with_rows):
            return None
        first = self._first_with.setdefault(tuple(leaf.shape for leaf in with_rows), index)
        return None if first == index else first


class _DetachedInputs:
    """Stand-ins for inputs that carry a graph, so that what lies behind them is back-propagated only once."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, batch: Batch) -> Batch:
        data, args, kwargs = map_leaves(self._stand_in, (batch.data, batch.args, batch.kwargs))
        return replace(batch, data=data, args=args, kwargs=kwargs)

    def _stand_in(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.grad_fn is None:
            return leaf
        return self._stand_ins.setdefault(id(leaf), (leaf, tensor_like(leaf, leaf.detach()).requires_grad_()))[1]

    def leaves(self) -> list[Tensor]:
        return [stand_in for _, stand_in in self._stand_ins.values()]

    def backward(self) -> None:
        if used := [(leaf, stand_in.grad) for leaf, stand_in in self._stand_ins.values() if stand_in.grad is not None]:
            # The graph is kept, because the attempt may yet fail.
            torch.autograd.backward([leaf for leaf, _ in used], [grad for _, grad in used], retain_graph=True)
