"""Adding up many micro-batches' half-precision gradients in float32.

bfloat16 has eight significant bits, so once a gradient holds a few hundred terms, further ones are rounded away.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from autobatch.memory import host
from autobatch.memory.storages import dense_parts, is_leaf, local_bytes, tensor_over

_TERMS_BETWEEN_MOVES = 64
_HOST_SHARE = 0.5
_ELEMENTS_AT_ONCE = 2**18


class GradientTotals:
    """Totals in host memory, into which the gradients are emptied now and then. A short sum needs none."""

    def __init__(self, parameters: Iterable[Tensor], micro_batches: int) -> None:
        self._parameters = too_coarse_for(micro_batches, parameters)
        if self._parameters and not has_room_for_totals(self._parameters):
            self._parameters = []
        self._last = micro_batches - 1
        self._totals: dict[tuple[int, int], Tensor] = {}

    def before_micro_batch(self, index: int) -> None:
        if index == self._last:  # whose backward pass reduces the gradients over the ranks
            self.put_back()
        elif not (self._totals and index % _TERMS_BETWEEN_MOVES):  # with no totals, the gradients may be large already
            for total, gradient in self._pieces():
                total.add_(gradient.cpu())
                gradient.zero_()

    def put_back(self) -> None:
        """Make the gradients hold the whole sum so far."""
        for total, gradient in self._pieces() if self._totals else ():
            gradient.copy_(total.add_(gradient.cpu()))
        self._totals = {}

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each gradient beside its total. The pieces are small, because a cast takes memory."""
        for parameter in self._parameters:
            if parameter.grad is None or parameter.grad.layout != torch.strided:
                continue
            for index, part in enumerate(dense_parts(parameter.grad)):
                if not (gradient := torch.atleast_1d(part.data)).numel():
                    continue
                if (key := (id(parameter), index)) not in self._totals:
                    self._totals[key] = tensor_over(bytearray(4 * gradient.numel()), torch.float32).view(gradient.shape)
                rows = max(_ELEMENTS_AT_ONCE * len(gradient) // gradient.numel(), 1)
                yield from zip(self._totals[key].split(rows), gradient.split(rows), strict=True)


def too_coarse_for(terms: int, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Those whose gradients lose over about 1% in a sum this long: above 128 terms in bfloat16, 1,024 in float16."""
    dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if terms * torch.finfo(dtype).eps > 1]
    found = {id(each): each for each in parameters if each.dtype in dtypes} if dtypes else {}
    return [each for each in found.values() if each.requires_grad and is_leaf(each)]


def has_room_for_totals(parameters: list[Tensor]) -> bool:
    return 2 * local_bytes(parameters) <= _HOST_SHARE * host.own_share_bytes()
