"""Working around `torch.compile`, whose compilations take memory that later steps do not need."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from autobatch.torch_internals import dynamo

_NEVER = 2**31 - 1


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled models eagerly. Each new size would cost a compilation, and count against the recompile limit."""
    with torch.compiler.set_stance("force_eager") if dynamo() else nullcontext():
        yield


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Pause Python's full garbage collections during a trial, because training may run many steps without one.

    At a graph break, compiling leaves the live tensors in a reference cycle. A first compilation makes enough objects
    to set off a full collection. One from torch's cache does not, and training then carries them for many steps.
    """
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds[:2], _NEVER)
        yield
    finally:
        gc.set_threshold(*thresholds)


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
