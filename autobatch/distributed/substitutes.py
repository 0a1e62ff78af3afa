"""Other ways to carry out an intercepted collective: on this rank alone, or as an all-to-all."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

import torch
from torch import Tensor

from autobatch.distributed.collectives import Collective, backend_for, flattened


class NeedsOtherRanks(Exception):
    """The step goes on with a Python object from another rank, for which nothing can stand in."""


def run_locally(call: Collective) -> Any:
    """Fill the outputs as if every rank held this rank's values. The memory is right; the values mean nothing."""
    call.refuse_point_to_point()
    if call.name in ("broadcast_", "scatter_"):
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if name := next((each for each in callers if each in ("broadcast_object_list", "scatter_object_list")), None):
            raise NeedsOtherRanks(f"{name} cannot run on one rank alone")
    if len(call.tensors) == 2:
        outputs, inputs = map(flattened, call.tensors)
        with torch.no_grad():
            for index, output in enumerate(outputs if inputs else ()):
                _fill(output, inputs[index * len(inputs) // len(outputs)], call.group.rank())
    return call.result()


def _fill(output: Tensor, source: Tensor, rank: int) -> None:
    # Through `.data`, because a real collective does not count as an in-place change for autograd.
    target, source = output.data, source.reshape(-1)
    if not target.numel() or not source.numel():
        return
    if target.numel() > source.numel() and target.is_contiguous() and target.numel() % source.numel() == 0:
        parts = target.view(-1, source.numel())
        for part in (parts[:rank], parts[rank + 1 :], parts[rank % len(parts)]):  # `source` may be this rank's part
            part.copy_(source)
    elif source.numel() % target.numel() == 0:
        parts = source.view(-1, *target.shape)
        target.copy_(parts[rank % len(parts)])
    else:
        target.zero_()


def is_gloo_all_gather(call: Collective) -> bool:
    if call.name not in ("allgather_", "_allgather_base_"):
        return False
    source = call.tensors[1] if call.name == "_allgather_base_" else call.tensors[1][0]
    return bool(source.is_cpu) and backend_for(call.group, "cpu") == "gloo"


def run_as_all_to_all(call: Collective) -> Any:
    """An all-gather as an all-to-all, which moves the same bytes.

    gloo's own all-gather allocates on its worker thread, after the collective has its place in the sequence. If that
    fails, the other ranks wait for ever and no placeholder can reach them.
    """
    outputs, source = call.tensors if call.name == "_allgather_base_" else (call.tensors[0][0], call.tensors[1][0])
    copies = torch.cat([source.data.reshape(-1).view(torch.uint8)] * call.group.size())
    if (whole := outputs if isinstance(outputs, Tensor) else _joined_in_place(outputs)) is not None:
        return call.result(call.group.alltoall_base(whole.data.view(-1).view(torch.uint8), copies, [], []))
    gathered = torch.empty_like(copies)
    call.group.alltoall_base(gathered, copies, [], []).wait()
    for output, part in zip(outputs, gathered.view(source.dtype).view(len(outputs), source.numel()), strict=True):
        output.data.copy_(part.view(output.shape))
    return call.result()


def _joined_in_place(parts: list[Tensor]) -> Tensor | None:
    """The tensor of which these are consecutive chunks, as FSDP1's are."""
    first = parts[0]
    for index, part in enumerate(parts):
        is_next = part.data_ptr() == first.data_ptr() + index * first.nbytes and part.is_contiguous()
        if not is_next or part.untyped_storage() is not first.untyped_storage():
            return None
    return first.data.as_strided((len(parts) * first.numel(),), (1,))
