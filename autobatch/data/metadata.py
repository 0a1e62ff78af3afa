"""Tensors that carry metadata for each row, as a batch of MONAI's `MetaTensor`s does.

A slice takes its rows' metadata along. A list of rows or `torch.cat` does not, so those rows are collated anew.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate


def has_metadata_for_rows(node: object) -> bool:
    return isinstance(node, Tensor) and getattr(node, "is_batch", False) is True


def collated_rows(tensor: Tensor, rows: list[int]) -> Any:
    samples = {row: tensor[row] for row in set(rows)}  # each takes the whole batch's metadata apart
    return default_collate([samples[row] for row in rows])


def concatenated(parts: Sequence[Tensor], rows: Sequence[int], axis: int) -> Any:
    """`torch.cat` of the outputs for micro-batches of these sizes."""
    if has_metadata_for_rows(parts[0]) and axis == 0 and list(map(len, parts)) == list(rows):
        return default_collate([row for part in parts for row in part.unbind()])
    return torch.cat(list(parts), axis)
