"""A step's metrics from torchmetrics, whose states and values must not depend on how the rows were split."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from autobatch.data.structure import tensors_in
from autobatch.patching import patched
from autobatch.state.inventory import Inventory, is_metric
from autobatch.strategies.analysis import operators
from autobatch.strategies.analysis.trace import Trace
from autobatch.strategies.analysis.values import Reason
from autobatch.strategies.unused import used_operators


@contextmanager
def fresh_metrics(inventory: Inventory) -> Iterator[list[tuple[str, Tensor]]]:
    """Inside it they start from their defaults. Afterwards the list has a name and the values of each state.

    `reset()` would empty the user's own lists.
    """
    metrics: list[Any] = [each for each in inventory.modules if is_metric(type(each))]  # type: ignore[arg-type]
    states = [(each, *entry) for each in metrics for entry in vars(each).get("_defaults", {}).items()]
    reached: list[tuple[str, Tensor]] = []
    with ExitStack() as stack:
        for metric, name, default in states:
            fresh = default.to(metric.device, copy=True) if isinstance(default, Tensor) else copy.copy(default)
            stack.enter_context(patched(metric, name, fresh))
        yield reached
        reached += [(type(metric).__name__, _values_in(getattr(metric, name))) for metric, name, _ in states]


def _values_in(state: Any) -> Tensor:
    """A list has an item for each update, so only its values count."""
    if isinstance(state, Tensor):
        return state.detach()
    return torch.cat([torch.zeros(0), *(each.detach().cpu().flatten() for each in tensors_in(state))]).sort().values


def branch_in_used_metric(trace: Trace) -> Reason | None:
    """A metric may give up on rows without a positive, and return a constant. Micro-batches are not checked in it."""
    in_metrics = [op for op in trace.ops if op.key[0].is_in_metric]
    reading = (op for op in in_metrics if not op.outputs or op.name in operators.SHAPED_BY_VALUES)
    if (first := next((op for op in reading if any(trace.is_from_batch(ref) for _, ref in op.inputs())), None)) is None:
        return None
    exported = [
        ref for op in trace.ops if not (op.outputs or op.key[0].is_harmless or op.is_for_show) for _, ref in op.inputs()
    ]
    if used_operators(trace.ops, [*trace.returned, *exported]).isdisjoint(op.key for op in in_metrics):
        return None
    return Reason(f"it uses the value of a metric that may branch on the whole batch at {first.key[0]}", False)
