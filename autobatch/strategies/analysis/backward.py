"""Finding the user's own backward code. A trace holds only the forward pass, so it cannot say what that code does."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType, SimpleNamespace
from typing import Any

import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from autobatch.memory.storages import is_ordinary
from autobatch.patching import patched
from autobatch.step.autograd import nodes_behind
from autobatch.torch_internals import custom_function_of, gradient_hooks_of


def has_custom_function(outputs: Iterable[Tensor], input_nodes: Iterable[Any] = ()) -> bool:
    """Whether an autograd function, other than those of DDP, FSDP and DTensor, lies between the inputs and outputs."""
    return any(custom_functions(outputs, input_nodes))


def custom_functions(outputs: Iterable[Tensor], input_nodes: Iterable[Any] = ()) -> Iterator[type]:
    functions = filter(None, map(custom_function_of, nodes_behind(outputs, excluded=input_nodes)))
    return (each for each in functions if not each.__module__.startswith(("torch.distributed", "torch.nn.parallel")))


def hooks_on_weights(weights: Iterable[Tensor], *, with_nodes: bool) -> tuple[bool, bool]:
    """Whether a hook gets a weight's gradient before that is accumulated, and whether one runs afterwards.

    `with_nodes` counts those on the weights' nodes of the graph, which Horovod and Megatron use, and so does FSDP1.
    """
    found = []
    for weight in weights:
        found.append(gradient_hooks_of(weight))
        is_plain = is_ordinary(type(weight)) and weight.layout == torch.strided and not weight.is_nested
        if with_nodes and is_plain and weight.requires_grad:
            node = get_gradient_edge(weight).node
            found.append((_has_hook(node.register_prehook), _has_hook(node.register_hook)))
    return any(before for before, _ in found), any(after for _, after in found)


def _has_hook(register: Callable[[Any], Any]) -> bool:
    """A node does not list its hooks, but the handle of a new one refers to the table that holds them all."""
    with register(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def may_add_hook(func: Any, args: Any, result: Any, caller: FrameType) -> bool:
    """For a call of a tensor's method. A hook on a node cannot be seen, but the node is first read from `grad_fn`."""
    if func is Tensor.register_hook:
        return "multi_grad" not in repr(args[1])
    is_node = getattr(func, "__self__", None) is Tensor.grad_fn and result is not None
    return is_node and caller.f_globals is not vars(torch.utils.checkpoint)


def reentrant_checkpoints_inlined(callback: Callable[[], object]) -> AbstractContextManager[None]:
    """On this thread, run their functions directly, after `callback()`. They would build no graph until backward."""
    original, thread = torch.utils.checkpoint.CheckpointFunction, threading.get_ident()

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if threading.get_ident() != thread:
            return original.apply(function, preserve_rng_state, *args)
        callback()
        return function(*args)

    return patched(torch.utils.checkpoint, "CheckpointFunction", SimpleNamespace(apply=apply))
