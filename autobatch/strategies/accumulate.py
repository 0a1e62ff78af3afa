"""Gradient accumulation: the step runs once on each micro-batch, and the gradients add up."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import map_leaves
from autobatch.step.base import Step


def accumulate(step: Step, micro_batches: list[Batch]) -> Any:
    """Run forward and backward on each, and return the joined output. A whole batch is the case of one."""
    first = micro_batches[0]
    has_graph = any(tensor.grad_fn is not None for tensor in step.inputs_with_gradients(first))
    if len(micro_batches) == 1 and not has_graph:
        return step.forward_backward(first, float(not first.is_padding))
    shares = step.shares(micro_batches) if len(micro_batches) > 1 else [1.0]
    inputs, outputs = _DetachedInputs(), []
    for batch, share in zip(micro_batches, shares, strict=True):
        is_last = batch is micro_batches[-1]
        with nullcontext() if is_last or not step.is_training else step.model.deferred_sync():
            outputs.append(step.forward_backward(inputs.of(batch) if has_graph else batch, share))
    inputs.backward()
    return joined(step, outputs, micro_batches, shares)


def joined(step: Step, outputs: list[Any], micro_batches: list[Batch], shares: list[float]) -> Any:
    """The whole batch's output, leaving out padding."""
    if len(outputs) == 1:
        return outputs[0]
    kept = [index for index, batch in enumerate(micro_batches) if not batch.is_padding]
    return step.join([outputs[i] for i in kept], [micro_batches[i] for i in kept], [shares[i] for i in kept])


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
        return self._stand_ins.setdefault(id(leaf), (leaf, leaf.detach().requires_grad_()))[1]

    def backward(self) -> None:
        if used := [(leaf, stand_in.grad) for leaf, stand_in in self._stand_ins.values() if stand_in.grad is not None]:
            # The graph is kept, because the attempt may yet fail.
            torch.autograd.backward([leaf for leaf, _ in used], [grad for _, grad in used], retain_graph=True)
