"""Clipping by the norm of the whole model's gradient, however it is sharded."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from autobatch.distributed.model import WrappedModel


def clip_gradients(model: WrappedModel, parameters: Iterable[Tensor], max_norm: float) -> None:
    """Collective for a sharded model."""
    norms: list[Tensor] = []
    counted: set[int] = set()
    for wrapper in model.wrappers:
        if hasattr(wrapper.root, "clip_grad_norm_"):  # FSDP1, whose shards look like whole tensors
            norms.append(wrapper.root.clip_grad_norm_(math.inf))
            counted.update(map(id, wrapper.root.parameters()))
    # Plain tensors, and DTensors of different meshes, cannot meet in one operator.
    by_mesh: dict[object, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    for group in by_mesh.values():
        if gradients := [p.grad for p in group if id(p) not in counted and p.grad is not None]:
            norm = get_total_norm(gradients)
            norms.append(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
    if not norms:
        return
    total = norms[0] if len(norms) == 1 else torch.stack([norm.to(norms[0].device).float() for norm in norms]).norm()
    for group in by_mesh.values():
        clip_grads_with_norm_(group, max_norm, total)
