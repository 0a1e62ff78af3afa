"""Describing a tensor that is made from Python's or NumPy's values, so that runs of any size can be compared."""

from __future__ import annotations

import ctypes
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

_ELEMENTS_AT_ONCE = 2**14


class Fingerprint(NamedTuple):
    """A checksum that more copies of a row do not change, and sums for values that scale with the rows."""

    checksum: str
    positive_sum: float
    negative_sum: float

    @classmethod
    def of(cls, tensor: Tensor) -> Fingerprint:
        tensor = tensor.detach().cpu()
        bits = tensor.unsqueeze(-1).view(torch.uint8)  # as a number, NaN would not equal itself
        for axis in range(tensor.ndim):
            bits = bits.narrow(axis, 0, _period(bits.movedim(axis, 0)))
        bits = bits.contiguous()
        return cls(checksum_of(bits.data_ptr(), bits.nbytes), *_sums(tensor))


def checksum_of(address: int, nbytes: int) -> str:
    """Of host memory, which it reads in place and without an operator."""
    return hex(zlib.crc32((ctypes.c_char * nbytes).from_address(address)))


def _period(tensor: Tensor) -> int:
    """The length of the shortest start of the tensor that the rest only repeats."""
    length = len(tensor)
    divisors = (each for each in range(1, length // 2 + 1) if length % each == 0)
    return next((each for each in divisors if tensor[each:].equal(tensor[:-each])), length)


def _sums(tensor: Tensor) -> tuple[float, float]:
    """Of the finite elements of each sign, since one sum could cancel. It copies only a part at a time."""
    positive = negative = 0.0
    for part in (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().split(_ELEMENTS_AT_ONCE):
        finite = part.double().nan_to_num(posinf=0, neginf=0)
        positive += finite.clamp(min=0).sum().item()
        negative += finite.clamp(max=0).sum().item()
    return positive, negative
