"""Activation checkpointing: blocks keep only their inputs, and run their forward pass again during backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from autobatch.distributed.model import is_wrapper_module, unwrapped
from autobatch.strategies.forwards import Forward, replaced_forward
from autobatch.strategies.recompute import Recompute

_FEWEST_LAYERS = 4  # in a row, for segments of them to save anything


@contextmanager
def checkpointed(roots: list[nn.Module], recompute: Recompute, *, is_nested: bool) -> Iterator[None]:
    """Checkpoint the outermost blocks of these models or, if `is_nested`, also the blocks within blocks."""
    with ExitStack() as stack:
        for module, forward in _replacements(roots, recompute, is_nested=is_nested):
            stack.enter_context(replaced_forward(module, forward))
        yield


def checkpoint_depth(roots: list[nn.Module]) -> int:
    """0 if there is nothing to checkpoint, 2 if nesting would checkpoint more than the outermost blocks, else 1."""
    outermost, nested = (len(_replacements(roots, Recompute(), is_nested=each)) for each in (False, True))
    return outermost and 1 + (nested > outermost)


def _replacements(roots: list[nn.Module], recompute: Recompute, *, is_nested: bool) -> list[tuple[nn.Module, Any]]:
    found: dict[nn.Module, Any] = {}

    def visit(module: nn.Module, *, is_block: bool) -> None:
        module = unwrapped(module)
        if module in found or isinstance(module, torch.jit.ScriptModule):
            return
        is_open = is_nested or not is_block
        forward = _segmented(module, recompute) if is_open else None
        if is_block or forward is not None:
            found[module] = Recomputed(module, forward or module.forward, recompute) if is_block else forward
        for child in module.children() if is_open else ():
            visit(child, is_block=_is_block(child, module))

    for root in roots:
        visit(root, is_block=len(roots) > 1 and _is_block(root, root))
    return list(found.items())


def _is_block(module: nn.Module, parent: nn.Module) -> bool:
    """A repeated block, or a module made of layers that holds none."""
    inner = unwrapped(module)
    if isinstance(inner, nn.ModuleList | nn.ModuleDict) or not (
        list(inner.children()) or isinstance(inner, nn.RNNBase)
    ):
        return False
    is_long = isinstance(inner, nn.Sequential) and len(inner) > 2 * _FEWEST_LAYERS
    siblings = [type(unwrapped(each)) for each in parent.children()]
    is_repeated = isinstance(parent, nn.ModuleList | nn.Sequential) and siblings.count(type(inner)) > 1
    return is_repeated or not (blocks_of(inner) or is_long or (len(siblings) == 1 and len(list(inner.children())) > 1))


def _segmented(module: nn.Module, recompute: Recompute) -> Callable[[Any], Any] | None:
    """For a `Sequential` of single layers: a `forward` that checkpoints them in segments, about √n at a time."""
    layers = list(module) if isinstance(module, nn.Sequential) else []
    is_plain = "forward" not in vars(module) and type(module).forward is nn.Sequential.forward
    if not is_plain or sum(not list(layer.children()) for layer in layers) < _FEWEST_LAYERS:
        return None
    segments: list[list[nn.Module]] = [[]]
    for layer in layers:
        is_full = len(segments[-1]) >= math.ceil(math.sqrt(len(layers)))
        if (is_full or list(layer.children())) and segments[-1] and not getattr(layer, "inplace", False):
            segments.append([])
        segments[-1].append(layer)

    def forward(value: Any) -> Any:
        for layers in segments:
            run = functools.partial(functools.reduce, lambda value, layer: layer(value), layers)
            is_kept = len(layers) == 1 or layers is segments[-1] or getattr(layers[0], "inplace", False)
            value = (
                run(value) if is_kept else recompute(run, [m for each in layers for m in each.modules()], (value,), {})
            )
        return value

    return forward


class Recomputed(Forward):
    """A block's `forward` under activation checkpointing."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any], recompute: Recompute) -> None:
        super().__init__(block, forward)
        self._recompute = recompute

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._recompute(self.__wrapped__, list(self._module.modules()), args, kwargs)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The repeated blocks. Single layers are left out, because a checkpoint would still keep their inputs."""
    members = list(module.children())
    if isinstance(module, nn.ModuleList | nn.Sequential) and not is_wrapper_module(module):
        blocks = [each for each in members if list(each.children()) and not isinstance(each, nn.ModuleList)]
        kinds = [type(unwrapped(block)) for block in blocks]
        if repeated := [block for block, kind in zip(blocks, kinds, strict=True) if kinds.count(kind) > 1]:
            return repeated + [block for each in members if each not in repeated for block in blocks_of(each)]
    return [block for member in members for block in blocks_of(member)]


def is_checkpointed(model: nn.Module) -> bool:
    """Whether the model is seen to use activation checkpointing already: ours, torch's wrapper, or Hugging Face's."""
    return any(
        isinstance(vars(module).get("forward"), Recomputed)
        or type(module).__name__ == "CheckpointWrapper"
        or any(vars(module).get(f"{name}_checkpointing") is True for name in ("gradient", "activation"))
        for module in model.modules()
    )
