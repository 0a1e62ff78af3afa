"""Noticing that a user's function runs its own backward pass."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def on_backward(callback: Callable[[Any], None]) -> Iterator[None]:
    """Call `callback(tensors)` before each `backward()` on this thread. Parameter hooks would miss FSDP's."""
    original, thread = torch.autograd.backward, threading.get_ident()

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            callback(tensors)
        original(tensors, *args, **kwargs)

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = original


def is_second_backward(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "backward through the graph a second time" in str(error)
