"""Looking into autograd graphs, and noticing that a user's function runs its own backward pass."""

from __future__ import annotations

import functools
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from autobatch.patching import patched

_BACKWARD = inspect.signature(torch.autograd.backward)
_callbacks: ContextVar[tuple[Callable[[Any], bool | None], ...]] = ContextVar("backward_callbacks", default=())


@contextmanager
def on_backward(callback: Callable[[Any], bool | None]) -> Iterator[None]:
    """Give `callback` the named arguments of each `backward()` on this thread, which is left out if it returns True.

    Parameter hooks would miss FSDP's.
    """
    original = vars(torch.autograd.backward).get("autobatch_original", torch.autograd.backward)

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> None:
        arguments = _BACKWARD.bind(*args, **kwargs).arguments
        if not any(each(arguments) for each in reversed(_callbacks.get())):
            original(*args, **kwargs)

    vars(backward)["autobatch_original"] = original
    token = _callbacks.set((*_callbacks.get(), callback))
    try:
        with patched(torch.autograd, "backward", backward):
            yield
    finally:
        _callbacks.reset(token)


def nodes_behind(tensors: Iterable[Tensor], depth: float = math.inf, excluded: Iterable[Any] = ()) -> Iterator[Any]:
    pending = deque((tensor.grad_fn, 0) for tensor in tensors)
    seen = set(excluded)
    while pending:
        node, distance = pending.popleft()
        if node is not None and node not in seen and distance <= depth:
            seen.add(node)
            yield node
            pending.extend((child, distance + 1) for child, _ in node.next_functions)


def leaves_behind(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors to whose `.grad` a backward pass from these would add."""
    own = [tensor for tensor in tensors if tensor.grad_fn is None]
    return own + [node.variable for node in nodes_behind(tensors) if hasattr(node, "variable")]


def zero_backward_from(tensors: Iterable[Tensor]) -> None:
    """Make a backward pass from these give exact zeros. Scaling by zero would not: a mean over no labels is NaN."""

    def zeros(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)

    for node in nodes_behind(tensors):
        if not hasattr(node, "variable"):  # that node outlives this graph
            node.register_hook(zeros)
