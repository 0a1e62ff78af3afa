"""`checkpoint_activations`: activation checkpointing that the user turns on, with no change to the model's code."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn

from autobatch.distributed.model import WrappedModel, unwrapped
from autobatch.errors import InvalidArgumentError
from autobatch.patching import patched
from autobatch.strategies.checkpoint import Recomputed, blocks_of
from autobatch.strategies.recompute import Recompute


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
        name = "activation" if hasattr(inner, "activation_checkpointing_enable") else "gradient"  # in Transformers 4
        if not getattr(inner, f"is_{name}_checkpointing"):
            had_hook = hasattr(inner, "_require_grads_hook")
            getattr(inner, f"{name}_checkpointing_enable")({"use_reentrant": False})
            undo.callback(getattr(inner, f"{name}_checkpointing_disable"))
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
        if not isinstance(block.forward, Recomputed):
            undo.enter_context(patched(block, "forward", Recomputed(block, block.forward, Recompute())))
    return undo


def can_checkpoint(model: nn.Module) -> bool:
    return bool(getattr(unwrapped(model), "supports_gradient_checkpointing", False) or blocks_of(model))
