"""Offloading: what the forward pass saves for backward waits in host memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autobatch.memory import host
from autobatch.strategies.saved_versions import changed_in_place
from autobatch.torch_internals import base_of, version_of

_SMALLEST_OFFLOADED_BYTES = 2**16
_CHECKED_EVERY_BYTES = 2**28
_WIDEST_SPAN = 8  # times a tensor's size


class _Kept(NamedTuple):
    """A saved tensor that stays on its device."""

    tensor: Tensor
    version: int

    def unpack(self) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise changed_in_place(self.tensor, "since the forward pass saved it")
        return self.tensor


class _Offloaded(NamedTuple):
    """A saved tensor's copy in host memory."""

    copy: Tensor
    device: torch.device
    strides: tuple[int, ...]

    def unpack(self) -> Tensor:
        """With the strides that it had, on which compiled code and custom kernels rely."""
        copy = self.copy
        return torch.empty_strided(copy.shape, self.strides, dtype=copy.dtype, device=self.device).copy_(copy)


@contextmanager
def offload_activations() -> Iterator[None]:
    """Keep what the enclosed forward pass saves for backward in host memory. Also a decorator.

    Weights stay where they are. On a CPU it does nothing.
    """
    room_bytes = 0

    def pack(tensor: Tensor) -> _Kept | _Offloaded:
        if not _is_worth_moving(tensor):
            return _Kept(tensor.detach(), version_of(tensor))
        nonlocal room_bytes
        if (room_bytes := room_bytes - tensor.nbytes) < 0:  # the host would not raise, but kill the process
            if host.own_share_bytes() < tensor.nbytes + _CHECKED_EVERY_BYTES:
                raise MemoryError("The host is out of memory for offloaded activations.")
            room_bytes = _CHECKED_EVERY_BYTES
        return _Offloaded(tensor.detach().cpu(), tensor.device, tensor.stride())

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.unpack()):
        yield


def _is_worth_moving(tensor: Tensor) -> bool:
    is_weight = isinstance(base_of(tensor), nn.Parameter)
    if is_weight or type(tensor) is not Tensor or tensor.is_cpu or tensor.is_nested or tensor.layout != torch.strided:
        return False
    # A thin slice would come back with all of its gaps, which may be most of a data set.
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    is_thin = span > _WIDEST_SPAN * tensor.numel()
    return tensor.nbytes >= _SMALLEST_OFFLOADED_BYTES and 0 not in tensor.stride() and not is_thin
