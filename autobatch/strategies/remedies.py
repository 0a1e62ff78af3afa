"""Ways to hold fewer activations that need no change to the model. Both leave the gradients as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autobatch.distributed.model import WrappedModel, is_wrapper_module, unwrapped
from autobatch.errors import InvalidArgumentError
from autobatch.patching import patched
from autobatch.torch_internals import base_of, own_buffers_of

_SMALLEST_OFFLOADED_BYTES = 2**16


@contextmanager
def offload_activations() -> Iterator[None]:
    """Keep what the enclosed forward pass saves for backward in host memory. Also a decorator.

    Weights stay where they are. On a CPU it does nothing.
    """

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        base = tensor if base_of(tensor) is None else base_of(tensor)
        stays = isinstance(base, nn.Parameter) or type(tensor) is not Tensor or tensor.layout != torch.strided
        if stays or tensor.is_cpu or tensor.nbytes < _SMALLEST_OFFLOADED_BYTES or 0 in tensor.stride():
            return tensor.detach(), tensor.device
        return tensor.detach().cpu(), tensor.device

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
        yield


class Checkpointing(ExitStack):
    """A handle on activation checkpointing, which lasts until `remove()` or the end of a `with` block."""

    remove = ExitStack.close


def checkpoint_activations(model: nn.Module, blocks: Iterable[nn.Module] | None = None) -> Checkpointing:
    """Have the model's blocks keep only their inputs, and run their forward pass again during backward.

    By default the blocks are the members of the outermost `ModuleList`s and `Sequential`s. A Hugging Face model uses
    its own checkpointing. The `state_dict` does not change.
    """
    inner: Any = unwrapped(WrappedModel(model).module)
    undo = Checkpointing()
    if blocks is None and getattr(inner, "supports_gradient_checkpointing", False):
        if not inner.is_gradient_checkpointing:
            had_hook = hasattr(inner, "_require_grads_hook")
            inner.gradient_checkpointing_enable({"use_reentrant": False})
            undo.callback(inner.gradient_checkpointing_disable)
            if not had_hook and hasattr(inner, "_require_grads_hook"):
                inner.disable_input_require_grads()  # only the reentrant kind needs that hook
        return undo
    chosen = [unwrapped(block) for block in (blocks_of(inner) if blocks is None else blocks)]
    if not chosen:
        raise InvalidArgumentError(
            f"This {type(inner).__name__} has no ModuleList or Sequential of blocks. Name the modules to recompute: "
            "autobatch.checkpoint_activations(model, [model.encoder, model.decoder])."
        )
    for block in chosen:
        if not isinstance(block.forward, _Recomputed):
            undo.enter_context(patched(block, "forward", _Recomputed(block, block.forward)))
    return undo


def can_checkpoint(model: nn.Module) -> bool:
    return bool(getattr(unwrapped(model), "supports_gradient_checkpointing", False) or blocks_of(model))


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The repeated blocks. Single layers are left out, because a checkpoint would still keep their inputs."""
    members = list(module.children())
    if isinstance(module, nn.ModuleList | nn.Sequential) and not is_wrapper_module(module):
        blocks = [each for each in members if list(each.children()) and not isinstance(each, nn.ModuleList)]
        kinds = [type(unwrapped(block)) for block in blocks]
        if repeated := [block for block, kind in zip(blocks, kinds, strict=True) if kinds.count(kind) > 1]:
            return repeated + [block for each in members if each not in repeated for block in blocks_of(each)]
    return [block for member in members for block in blocks_of(member)]


class _Recomputed:
    """A block's `forward` under activation checkpointing."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any]) -> None:
        self._block, self._forward = block, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        has_statistics = any(getattr(module, "track_running_stats", False) for module in self._block.modules())
        options: dict[str, Any] = {"context_fn": lambda: (nullcontext(), self._keeping_statistics())}
        return checkpoint(
            lambda *args: self._forward(*args, **kwargs),
            *args,
            use_reentrant=False,
            **(options if has_statistics else {}),
        )

    @contextmanager
    def _keeping_statistics(self) -> Iterator[None]:
        """BatchNorm would count the batch twice, so the second pass gets copies to write to."""
        norms = [module for module in self._block.modules() if getattr(module, "track_running_stats", False)]
        kept = [(norm, dict(norm.named_buffers(recurse=False))) for norm in norms]
        try:
            for norm, buffers in kept:
                own_buffers_of(norm).update({name: buffer.clone() for name, buffer in buffers.items()})
            yield
        finally:
            for norm, buffers in kept:
                own_buffers_of(norm).update(buffers)
