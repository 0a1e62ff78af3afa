"""Working around `torch.compile`, whose compilations take memory that later steps do not need."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from autobatch.patching import changed_setting, wrap
from autobatch.torch_internals import does_mode_forbid_compiling, dynamo

_NEVER = 2**31 - 1
_COMPILE_THEIR_ARGUMENTS = ("torch._higher_order_ops.", "torch.nn.attention.")


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled models eagerly. Each new size would cost a compilation, and count against the recompile limit."""
    with ExitStack() as stack:
        if dynamo():
            stack.enter_context(changed_setting("stance", _force_eager))
            wrap(stack, torch, "compile", _compile_for_torch)
        yield


def _force_eager() -> Callable[[], object]:
    stance = torch.compiler.set_stance("force_eager")  # which takes effect at once
    return lambda: stance.__exit__(None, None, None)


def _compile_for_torch(compile_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.cond` and `flex_attention` compile the functions that they are given, and backward fails without that."""
    compiled, caller = compile_(*args, **kwargs), sys._getframe(1).f_globals.get("__name__", "")
    is_needed = caller.startswith(_COMPILE_THEIR_ARGUMENTS) and not does_mode_forbid_compiling()
    return torch.compiler.set_stance("default")(compiled) if is_needed else compiled


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Pause Python's full garbage collections during a trial, because training may run many steps without one.

    At a graph break, compiling leaves the live tensors in a reference cycle. A first compilation makes enough objects
    to set off a full collection. One from torch's cache does not, and training then carries them for many steps.
    """

    def pause() -> Callable[[], object]:
        thresholds = gc.get_threshold()
        gc.set_threshold(*thresholds[:2], _NEVER)
        return lambda: gc.set_threshold(*thresholds)

    with changed_setting("garbage collection", pause):
        yield


class CompilationWatch:
    """A reusable context manager that notes whether `torch.compile` compiled anything inside it."""

    def __init__(self) -> None:
        self.has_compiled = False
        self._handler: Any = None

    def __enter__(self) -> None:
        self.has_compiled = False
        self._handler = (compiler := dynamo()) and compiler.callback_handler
        if self._handler is not None:
            self._handler.register_start_callback(self._note)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None and self._note in self._handler.start_callbacks:  # a reset removes it
            self._handler.remove_start_callback(self._note)
        self._handler = None

    def _note(self, *_: object) -> None:
        self.has_compiled = True

    def describe(self) -> str:
        if not self.has_compiled:
            return "Nothing was compiled in this step."
        metrics = dynamo().utils.get_compilation_metrics()
        latest = next((entry for entry in reversed(metrics) if entry.is_forward), None)
        if reason := getattr(latest, "recompile_reason", None):
            return f"torch.compile recompiled in this step, because: {reason.strip().splitlines()[0]}"
        return "torch.compile compiled in this step."
