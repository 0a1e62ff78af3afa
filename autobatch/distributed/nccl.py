"""Making NCCL take its buffers early. It connects each algorithm at its first use, and a failure there is fatal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autobatch.distributed.collectives import backend_for, method_for
from autobatch.distributed.model import WrappedModel

# NCCL chooses among its algorithms and protocols by size.
_SIZES_BYTES = (2**10, 2**16, 2**21, 2**26)


def warm_up(groups: list[Any], model: WrappedModel, have_all_room: Callable[[bool], bool]) -> None:
    """Run the collectives of training once at each size, in each of these groups. Collective."""
    if groups := [group for group in groups if backend_for(group, "cuda") == "nccl"]:
        model.memory.empty_cache()
        for nbytes in _SIZES_BYTES:
            _run_each(groups, nbytes, model.device, have_all_room)
        model.memory.synchronize()
        model.memory.empty_cache()


def _run_each(groups: list[Any], nbytes: int, device: torch.device, have_all_room: Callable[[bool], bool]) -> None:
    try:
        buffer = torch.zeros(nbytes // 4, device=device)
    except torch.OutOfMemoryError:
        have_all_room(False)
        return
    for group in groups if have_all_room(True) else ():
        whole = buffer[: len(buffer) // group.size() * group.size()]
        part = whole.view(group.size(), -1)[group.rank()]
        for name, tensors in (
            ("allreduce_", [[whole]]),
            ("broadcast_", [[whole]]),
            ("_allgather_base_", [whole, part]),
            ("_reduce_scatter_base_", [part, whole]),
        ):
            method, options = method_for(group, name)
            method(*tensors, options).wait()
