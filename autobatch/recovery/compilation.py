"""Working around `torch.compile`, whose compilations take memory that later steps do not need."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

_NEVER = 2**31 - 1


@contextmanager
def uncompiled() -> Iterator[None]:
    """For probes: each new size would cost a compilation, and count against torch's limit on those."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield


@contextmanager
def garbage_kept() -> Iterator[None]:
    """Put off Python's full collections, so that a trial cannot pass by the luck of meeting one.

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
    """A context manager, which may be entered again and again."""

    def __init__(self) -> None:
        self.has_compiled = False
        self._handler: Any = None

    def __enter__(self) -> None:
        self.has_compiled = False
        self._handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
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
        metrics = sys.modules["torch._dynamo.utils"].get_compilation_metrics()
        latest = next((entry for entry in reversed(metrics) if entry.is_forward), None)
        if reason := getattr(latest, "recompile_reason", None):
            return f"torch.compile recompiled in this step, because: {reason.strip().splitlines()[0]}"
        return "torch.compile compiled in this step."
