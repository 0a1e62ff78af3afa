"""A few values of a forward pass's outputs, which show whether its recomputation gave the same."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autobatch.data.structure import tensors_in
from autobatch.memory.storages import detached, is_ordinary

_MOST_ELEMENTS = 256
# Kernels that add in no fixed order, such as `scatter_add` on a GPU, round differently each time.
_ROUNDING_ERRORS, _LEAST_TOLERANCE = 8, 1e-3


class OutputSamples:
    """Evenly spaced elements of each floating-point output. `dtypes` are others that it was computed in."""

    def __init__(self, output: Any, dtypes: Iterable[torch.dtype]) -> None:
        self._samples = _samples_of(output)
        devices = {each.device.type for each in self._samples}
        autocast = [torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)]
        used = {*dtypes, *autocast, *(each.dtype for each in self._samples)}
        rounding = max((torch.finfo(each).eps for each in used if each.is_floating_point), default=0.0)
        self._tolerance = max(_ROUNDING_ERRORS * rounding, _LEAST_TOLERANCE)

    def differ_from(self, output: Any) -> bool:
        """Whether any is further off than rounding explains, beside the largest of its tensor. Waits for the device."""
        samples = _samples_of(output)
        if [each.shape for each in samples] != [each.shape for each in self._samples]:
            return True
        for pair in zip(self._samples, samples, strict=True):
            # An overflow must reach the gradient scaler, so what is not finite counts as zero.
            first, second = (each.float().nan_to_num(0.0, 0.0, 0.0) for each in pair)
            if (first - second).abs().max() > self._tolerance * first.abs().max():
                return True
        return False


def _samples_of(output: Any) -> list[Tensor]:
    with torch.no_grad():
        tensors = (each.to_local() if hasattr(each, "to_local") else each for each in tensors_in(output))
        return [_sample(detached(each)) for each in tensors if _can_sample(each)]


def _can_sample(tensor: Tensor) -> bool:
    """Wrapper subclasses may not support slicing. The results of collectives do, and must be waited for."""
    is_known = is_ordinary(type(tensor)) or type(tensor).__module__.startswith("torch.distributed")
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_known and is_dense and tensor.is_floating_point() and tensor.numel() > 0


def _sample(tensor: Tensor) -> Tensor:
    """Only slices and a copy, which the check of a micro-batch's operators passes over."""
    steps, room = [1] * tensor.ndim, _MOST_ELEMENTS
    for done, axis in enumerate(sorted(range(tensor.ndim), key=tensor.size)):
        length = tensor.size(axis)
        steps[axis] = -(-length // int(room ** (1 / (tensor.ndim - done))))
        room //= -(-length // steps[axis])
    return tensor[tuple(slice(None, None, step) for step in steps)].clone()
