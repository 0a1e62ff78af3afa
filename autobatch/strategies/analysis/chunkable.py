"""Finding the modules that treat rows apart, by following the rows from each one's entry to its exit."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from autobatch.data.layouts import ShortAxis, short_axes_of
from autobatch.data.structure import Path
from autobatch.distributed.model import holds_sharded_units, is_wrapper_module
from autobatch.strategies.analysis import operators
from autobatch.strategies.analysis.dataflow import Dataflow
from autobatch.strategies.analysis.full_size import Dependence
from autobatch.strategies.analysis.pair import Sizes
from autobatch.strategies.analysis.records import ModuleCall, Op, Ref
from autobatch.strategies.analysis.trace import Trace
from autobatch.strategies.analysis.values import Kind, Reason, Value
from autobatch.strategies.expected import Expected, Place, axes_of, places_of, row_axes_of
from autobatch.strategies.unused import unused_operators
from autobatch.torch_internals import gradient_hooks_of

# The paths and dimensions of a call's arguments, by which one way of calling a module is told from another.
Signature = tuple[tuple[Path, int], ...]
# What lets one analysis recognise another's call of a module: how it was called, and the code that it ran.
CallKey = tuple[nn.Module, Signature, frozenset[Place]]


@dataclass(frozen=True)
class Chunking:
    """The row axes of a module's inputs and outputs, for one way of calling it. The rest is shared."""

    inputs: dict[Path, int]
    outputs: dict[Path, int]
    expected: Expected
    short_axes: set[ShortAxis] = field(compare=False)  # of the inputs


def signature_of(inputs: dict[Path, Any]) -> Signature:
    return tuple((path, len(leaf.shape) if isinstance(leaf, Tensor | Ref) else 0) for path, leaf in inputs.items())


def find_chunkable(
    first: Trace, small: Trace, large: Trace, sizes: Sizes, stateful_ids: Collection[int], *, has_wrappers: bool
) -> dict[nn.Module, dict[Signature, Chunking]]:
    """`first` is the run before the other two, which had another random state and may also have filled caches."""
    last_use = {ref.id: position for position, op in enumerate(large.ops) for _, ref in op.inputs()}
    last_use |= {key: max(position, last_use.get(key, 0)) for key, position in large.hooked.items()}
    last_use |= {ref.id: len(large.ops) for ref in large.returned}
    first_time_only = places_of(first.ops) - places_of(large.ops)
    seeded = large.seeded(first, small)
    found = {}
    for module, smalls, larges in _candidates(small, large):
        if (
            any(_has_unseen_backward(call, has_wrappers) for call in larges)
            or any(call.start <= position < (call.stop or 0) for call in larges for position in seeded)
            or any(id(each) in stateful_ids for each in module.modules())
        ):
            continue
        ways: dict[Signature, list[Chunking | None]] = defaultdict(list)
        for pair in zip(smalls, larges, strict=True):
            chunking = _chunking(*pair, Dataflow(small, large, sizes), last_use, first_time_only)
            ways[signature_of(pair[1].inputs)].append(chunking)
        if agreed := {key: chunking for key, calls in ways.items() if (chunking := _for_all(calls))}:
            found[module] = agreed
    return found


def _for_all(calls: list[Chunking | None]) -> Chunking | None:
    """None unless all these calls can be chunked in one way."""
    if (first := calls[0]) is None or any(each != first for each in calls):
        return None
    short_axes = set.intersection(*(each.short_axes for each in calls if each))
    row_axes = set.intersection(*(set(each.expected.row_axes.items()) for each in calls if each))
    return replace(first, short_axes=short_axes, expected=replace(first.expected, row_axes=dict(row_axes)))


def find_mixing(small: Trace, large: Trace, sizes: Sizes, dependence: Dependence) -> dict[CallKey, Reason]:
    """The calls of which chunks give another output, or may, each with the surest reason."""
    found = {}
    for module, smalls, larges in _candidates(small, large):
        unexplained = Reason(f"the output of {type(module).__name__} depends on the places or the number of the rows")
        for few, more in zip(smalls, larges, strict=True):
            flow = Dataflow(small, large, sizes)
            axes = _follow(few, more, flow)
            reasons = [each.reason or unexplained for each in _unjoinable(few, more, flow, axes[1])] if axes else []
            if dependence.reason and module in dependence.modules:
                reasons.append(dependence.reason)
            if reasons:
                places = places_of(large.ops[more.start : more.stop], caller=more.caller)
                found[module, signature_of(more.inputs), places] = max(reasons, key=lambda each: each.is_certain)
    return found


def modules_unreached_by(trace: Trace, inputs: Iterable[Ref]) -> set[nn.Module]:
    """Those whose outputs are not computed from these inputs, as a positional embedding's are not."""
    reached = {ref.id for ref in inputs}
    for op in trace.ops:
        if op.name not in operators.FACTORIES and any(ref.id in reached for _, ref in op.inputs()):
            reached.update(ref.id for ref in op.outputs)
    fed = {call.module for call in trace.calls if call.stop is None or not reached.isdisjoint(_returned(call))}
    return {call.module for call in trace.calls} - fed


def _candidates(small: Trace, large: Trace) -> Iterator[tuple[nn.Module, list[ModuleCall], list[ModuleCall]]]:
    """The modules that are worth chunking, if both traces call them equally often, with those calls."""
    calls: dict[nn.Module, tuple[list[ModuleCall], list[ModuleCall]]] = defaultdict(lambda: ([], []))
    for side, trace in enumerate((small, large)):
        for call in trace.calls:
            calls[call.module][side].append(call)
    for module, (smalls, larges) in calls.items():
        if len(smalls) == len(larges) and _is_worth_chunking(module):
            yield module, smalls, larges


def bytes_by_rows(
    chunkable: Collection[nn.Module], small: Trace, large: Trace, sizes: Sizes, rows: int, *, in_chunks: bool
) -> float:
    """About the most that this many rows hold, with their gradients: in these modules, or in the rest of the step."""
    total = 0.0
    calls = [call for call in large.calls if call.module in chunkable and call.stop is not None]
    inside = {position for call in calls for position in range(call.start, (call.stop or 1) - 1)}
    counted = {op.key: op for position, op in enumerate(large.ops) if (position in inside) == in_chunks}
    for op in small.ops:
        for few, more in zip(op.outputs, counted[op.key].outputs, strict=False) if op.key in counted else ():
            row_axes = sum(a != b for a, b in zip(few.shape, more.shape, strict=False))
            total += bool(row_axes) * math.prod(more.shape) * more.dtype.itemsize * (rows / sizes.large) ** row_axes
    return 2 * total


def works_on_models_outputs(trace: Trace, chunkable: Collection[nn.Module]) -> bool:
    """Whether what the analysis could not follow lies around the model, and not in it or in a loop that feeds it."""
    outermost, end = [], 0
    for call in sorted(trace.calls, key=lambda call: (call.start, -(call.stop or 0))):
        if call.start >= end and any(True for _ in call.module.parameters()):
            outermost.append(call.module)
            end = call.stop or end
    unchunked = [each for each in outermost if each not in chunkable and list(each.children())]
    leaves_torch = any(not (op.outputs or op.is_for_show) for op in trace.ops[end:])
    return not unchunked or (leaves_torch and len(set(unchunked)) == len(unchunked))


def _is_worth_chunking(module: nn.Module) -> bool:
    """A single layer keeps nothing but its input. Chunks would repeat the collectives of units inside a module."""
    is_layer = type(module).__module__.startswith("torch.nn") and not list(module.children())
    is_heavy = isinstance(module, nn.RNNBase | nn.MultiheadAttention)
    return (is_heavy or not is_layer) and not is_wrapper_module(module) and not holds_sharded_units(module)


def _has_unseen_backward(call: ModuleCall, has_wrappers: bool) -> bool:
    """Whether backward would call other code once for each chunk.

    A reentrant checkpoint calls its weights' hooks, among them those by which DDP and FSDP take a gradient as final.
    """
    hooks = (any(gradient_hooks_of(each)) for each in call.module.parameters())
    return call.has_custom_backward or (call.has_reentrant_checkpoint and (has_wrappers or any(hooks)))


def _chunking(
    small: ModuleCall, large: ModuleCall, flow: Dataflow, last_use: dict[int, int], first_time_only: Any
) -> Chunking | None:
    if large.stop is None or (followed := _follow(small, large, flow)) is None:
        return None
    inputs, outputs = followed
    if flow.exports or flow.branch or flow.caught_error() or any(_unjoinable(small, large, flow, outputs)):
        return None
    ops, returned = flow.large.ops[large.start : large.stop], _returned(large)
    if any(_may_be_counted(few, more, flow) for few, more in zip(flow.small.ops[small.start :], ops, strict=False)):
        return None
    if flow.fills_a_mask(ops):  # each chunk would get an equal share of the images
        return None
    # A hook may carry a tensor out, and would see only the last chunk of it.
    made = (ref.id for op in ops for ref in op.outputs if ref.id not in returned)
    has_escaped = any(
        last_use.get(each, 0) >= large.stop and flow.values[each].kind is not Kind.SHARED for each in made
    )
    has_written = any(large.start <= position < large.stop for position in flow.large.state_writes)
    if has_escaped or has_written or large.has_changed_inputs or large.has_recording_hook or not outputs:
        return None
    # cuDNN draws a seed only in a module's first call, which must still count as the same way of calling it.
    own = (op for op in ops if op.name not in operators.CUDNN_SEEDING)
    places, axes = places_of(ops, caller=large.caller), axes_of(own, large.caller)
    unused = unused_operators(ops, flow.values, (large.outputs[path] for path in returned.values()))
    first, axis = next(iter(inputs.items()))
    row_axes = row_axes_of(ops, flow.values, large.inputs[first].shape[axis], large.caller)
    expected = Expected(places, first_time_only, flow.varying(), axes, unused=unused, row_axes=row_axes)
    short = (short_axes_of(path, leaf.shape) for path, leaf in large.inputs.items() if isinstance(leaf, Ref))
    return Chunking(inputs, outputs, expected, {axis for each in short for axis in each})


def _may_be_counted(small: Op, large: Op, flow: Dataflow) -> bool:
    """Whether Python could take a count from the result's shape, which copies of this row do not show."""
    is_shaped = large.name in operators.SHAPED_BY_VALUES and flow.values[large.outputs[0].id].kind is not Kind.SHARED
    return is_shaped and small.outputs[0].shape == large.outputs[0].shape


def _follow(small: ModuleCall, large: ModuleCall, flow: Dataflow) -> tuple[dict[Path, int], dict[Path, int]] | None:
    """Take `flow` through one call. Returns the row axes of its inputs and outputs, if the rows could be followed."""
    if small.stop is None or large.stop is None or not (inputs := _row_axes(small.inputs, large.inputs, flow)):
        return None
    for path, leaf in large.inputs.items():
        if isinstance(leaf, Ref):
            flow.values[leaf.id] = flow.rows_value(small.inputs[path], leaf)
    if flow.follow(flow.small.ops[small.start : small.stop], flow.large.ops[large.start : large.stop]):
        return None
    outputs = _row_axes(small.outputs, large.outputs, flow)
    return None if outputs is None else (inputs, outputs)


def _returned(call: ModuleCall) -> dict[int, Path]:
    return {leaf.id: path for path, leaf in call.outputs.items() if isinstance(leaf, Ref)}


def _unjoinable(small: ModuleCall, large: ModuleCall, flow: Dataflow, with_rows: Collection[Path]) -> Iterator[Value]:
    """The outputs that are neither the rows in their order nor the same for any rows."""
    for path in _returned(large).values():
        value, shape = flow.value_of(small.outputs[path], large.outputs[path]), large.outputs[path].shape
        can_join = value.can_concatenate(shape, flow.sizes.large) if path in with_rows else value.kind is Kind.SHARED
        if not can_join:
            yield value


def _row_axes(small: dict[Path, Any], large: dict[Path, Any], flow: Dataflow) -> dict[Path, int] | None:
    """None if something differs between the traces that is not rows, or is an object that could hide them."""
    if small.keys() != large.keys():
        return None
    axes = {}
    for path, leaf in large.items():
        if not (isinstance(leaf, Ref) and isinstance(small[path], Ref)):
            if leaf != small[path] or isinstance(leaf, type):
                return None
        elif (axis := flow.sizes.axis_of(small[path].shape, leaf.shape)) is not None:
            axes[path] = axis
    return None if any(axis < 0 for axis in axes.values()) else axes
