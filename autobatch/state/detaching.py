"""Copies of objects that share their tensors' data, but hold no autograd graph."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.memory.storages import is_leaf
from autobatch.state.reachable import objects_near


def has_graph(value: object) -> bool:
    return any(isinstance(each, Tensor) and not is_leaf(each) for each in objects_near([value]))


def detached_copies(values: list[Any], shared: dict[int, Any]) -> dict[int, Any]:
    """The copy of each value and of its parts, by the original's id. Nothing, if one of them cannot be copied."""
    near = objects_near(values)
    shared = shared | {id(x): x for x in near if isinstance(x, nn.Module | Optimizer) or _is_leaf_tensor(x)}
    try:
        # They still require gradients, so that a forward pass that reads them saves the same tensors for backward.
        memo = {id(x): x.detach().requires_grad_() for x in near if isinstance(x, Tensor) and id(x) not in shared}
        memo |= shared
        copy.deepcopy(values, memo)
    except Exception:  # such as a lock among them
        return {}
    pairs: list[tuple[Any, Any]] = [(x, memo[id(x)]) for x in near if memo.get(id(x), x) is not x]
    pairs += [(vars(x), vars(new)) for x, new in pairs if hasattr(x, "__dict__") and not isinstance(x, Tensor)]
    return {id(x): new for x, new in pairs}


def _is_leaf_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and is_leaf(value)
