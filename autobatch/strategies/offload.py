"""Offloading: what the forward pass saves for backward waits in host memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from autobatch.memory import host
from autobatch.torch_internals import base_of

_SMALLEST_OFFLOADED_BYTES = 2**16
_CHECKED_EVERY_BYTES = 2**28


@contextmanager
def offload_activations() -> Iterator[None]:
    """Keep what the enclosed forward pass saves for backward in host memory. Also a decorator.

    Weights stay where they are. On a CPU it does nothing.
    """
    room_bytes = 0

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        base = tensor if base_of(tensor) is None else base_of(tensor)
        stays = isinstance(base, nn.Parameter) or type(tensor) is not Tensor or tensor.layout != torch.strided
        if stays or tensor.is_cpu or tensor.nbytes < _SMALLEST_OFFLOADED_BYTES or 0 in tensor.stride():
            return tensor.detach(), tensor.device
        nonlocal room_bytes
        if (room_bytes := room_bytes - tensor.nbytes) < 0:  # the host would not raise, but kill the process
            if host.own_share_bytes() < tensor.nbytes + _CHECKED_EVERY_BYTES:
                raise MemoryError("The host is out of memory for offloaded activations.")
            room_bytes = _CHECKED_EVERY_BYTES
        return tensor.detach().cpu(), tensor.device

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
        yield
