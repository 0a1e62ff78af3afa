"""Cutting the padding off a tokenizer's batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from autobatch.data.structure import map_leaves, rebuild, tensor_like

_MULTIPLE = 8  # of the length, which suits tensor cores and keeps the shapes few


def lengths_of(data: Any) -> list[int] | None:
    """Where each row's `attention_mask` ends, if the batch has one."""
    mask = data.get("attention_mask") if isinstance(data, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    lengths: list[int] = ((mask != 0).flip(1).cumsum(1) > 0).sum(1).tolist()
    return lengths


def trimmed(data: Any, longest: int) -> Any:
    """The batch without the columns after its longest row, unless they hold anything but one value in each tensor."""
    shape, length = data["attention_mask"].shape, max(-(-longest // _MULTIPLE), 1) * _MULTIPLE
    padded = {name: value for name, value in data.items() if isinstance(value, Tensor) and value.shape[:2] == shape}
    if length >= shape[1] or not all(bool((each[:, length:] == each[0, -1]).all()) for each in padded.values()):
        return data
    return rebuild(data, {**data, **map_leaves(lambda x: tensor_like(x, x[:, :length].contiguous()), padded)})
