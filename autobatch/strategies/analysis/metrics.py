"""What some runs add to the states of torchmetrics' objects, which must not depend on how the rows were split."""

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
