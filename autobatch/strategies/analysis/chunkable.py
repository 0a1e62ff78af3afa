"""Finding the modules that treat rows apart, by following the rows from each one's entry to its exit."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from autobatch.data.structure import Path
from autobatch.distributed.model import holds_sharded_units, is_wrapper_module
from autobatch.strategies.analysis import rows
from autobatch.strategies.analysis.dataflow import Dataflow
from autobatch.strategies.analysis.pair import Sizes
from autobatch.strategies.analysis.trace import ModuleCall, Ref, Trace
from autobatch.strategies.analysis.values import Kind
from autobatch.strategies.observer import Expected, axes_of, places_of
from autobatch.torch_internals import gradient_hooks_of

# The paths and dimensions of a call's arguments, by which one way of calling a module is told from another.
Signature = tuple[tuple[Path, int], ...]


@dataclass(frozen=True)
class Chunking:
    """The row axes of a module's inputs and outputs, for one way of calling it. The rest is shared."""

    inputs: dict[Path, int]
    outputs: dict[Path, int]
    expected: Expected


def signature_of(inputs: dict[Path, Any]) -> Signature:
    return tuple((path, len(getattr(leaf, "shape", ()))) for path, leaf in inputs.items())


def find_chunkable(
    first: Trace, small: Trace, large: Trace, sizes: Sizes, stateful_ids: Collection[int]
) -> dict[nn.Module, dict[Signature, Chunking]]:
    """`first` is the run before the other two, which had another random state and may also have filled caches."""
    last_use = {ref.id: position for position, op in enumerate(large.ops) for _, ref in op.inputs()}
    last_use |= {key: max(position, last_use.get(key, 0)) for key, position in large.hooked.items()}
    first_time_only = places_of(first.ops) - places_of(large.ops)
    seeded = large.seeded(first, small)
    calls: dict[nn.Module, tuple[list[ModuleCall], list[ModuleCall]]] = defaultdict(lambda: ([], []))
    for side, trace in enumerate((small, large)):
        for call in trace.calls:
            calls[call.module][side].append(call)
    found = {}
    for module, (smalls, larges) in calls.items():
        if (
            len(smalls) != len(larges)
            or not _is_worth_chunking(module)
            or any(map(_has_unseen_backward, larges))
            or any(call.start <= position < (call.stop or 0) for call in larges for position in seeded)
            or any(id(each) in stateful_ids for each in module.modules())
        ):
            continue
        ways: dict[Signature, list[Chunking | None]] = defaultdict(list)
        for pair in zip(smalls, larges, strict=True):
            chunking = _chunking(*pair, Dataflow(small, large, sizes), last_use, first_time_only)
            ways[signature_of(pair[1].inputs)].append(chunking)
        if agreed := {key: one for key, (one, *others) in ways.items() if one and all(each == one for each in others)}:
            found[module] = agreed
    return found


def bytes_outside(chunkable: Collection[nn.Module], small: Trace, large: Trace, sizes: Sizes, batch_size: int) -> float:
    """About the most that the rest of the step, the loss above all, holds for a whole batch, with its gradients."""
    total = 0.0
    calls = [call for call in large.calls if call.module in chunkable and call.stop is not None]
    inside = {position for call in calls for position in range(call.start, (call.stop or 1) - 1)}
    outside = {op.key: op for position, op in enumerate(large.ops) if position not in inside}
    for op in small.ops:
        for few, more in zip(op.outputs, outside[op.key].outputs, strict=False) if op.key in outside else ():
            row_axes = sum(a != b for a, b in zip(few.shape, more.shape, strict=False))
            total += (
                bool(row_axes) * math.prod(more.shape) * more.dtype.itemsize * (batch_size / sizes.large) ** row_axes
            )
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


def _has_unseen_backward(call: ModuleCall) -> bool:
    """Whether backward would call the user's code once for each chunk. A reentrant checkpoint calls weights' hooks."""
    return call.has_custom_backward or (
        call.has_reentrant_checkpoint and any(any(gradient_hooks_of(each)) for each in call.module.parameters())
    )


def _chunking(
    small: ModuleCall, large: ModuleCall, flow: Dataflow, last_use: dict[int, int], first_time_only: Any
) -> Chunking | None:
    if small.stop is None or large.stop is None or (inputs := _row_axes(small.inputs, large.inputs, flow)) is None:
        return None
    for path in inputs:
        flow.values[large.inputs[path].id] = flow.rows_value(small.inputs[path], large.inputs[path])
    ops = flow.large.ops[large.start : large.stop]
    if not inputs or flow.follow(flow.small.ops[small.start : small.stop], ops) or flow.exports:
        return None
    if (outputs := _row_axes(small.outputs, large.outputs, flow)) is None:
        return None
    returned = {leaf.id: path for path, leaf in large.outputs.items() if isinstance(leaf, Ref)}
    for path in returned.values():
        value = flow.value_of(small.outputs[path], large.outputs[path])
        in_order = (
            (None, rows.in_blocks(large.outputs[path].shape[value.axis], flow.sizes.large)) if path in outputs else ()
        )
        is_rows = (
            value.kind is Kind.ROWS and value.owners in in_order and not (value.is_positional or value.denominators)
        )
        if not (is_rows if path in outputs else value.kind is Kind.SHARED):
            return None
    # A hook may carry a tensor out, and would see only the last chunk of it.
    made = (ref.id for op in ops for ref in op.outputs if ref.id not in returned)
    has_escaped = any(
        last_use.get(each, 0) >= large.stop and flow.values[each].kind is not Kind.SHARED for each in made
    )
    has_written = any(large.start <= position < large.stop for position in flow.large.state_writes)
    if has_escaped or has_written or large.has_changed_inputs or not outputs:
        return None
    places, axes = places_of(ops, caller=large.caller), axes_of(op for op in ops if op.key[0] != large.caller)
    return Chunking(inputs, outputs, Expected(places, first_time_only, flow.varying(), axes))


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
