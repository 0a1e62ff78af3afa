"""Placeholder collectives: full of zeros, and issued only so that the ranks waiting in the real one can go on."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autobatch.distributed.collectives import Collective, method_for

Description = dict[str, Any]


def describe(call: Collective) -> Description:
    """Plain data, from which any rank of the group can issue the same collective."""
    reduction = call.arguments.get("reduce_op")
    return {
        "name": call.name,
        "tensors": _shapes(call.tensors),
        "reduction": None if reduction is None else _code_of(reduction),
        "root": call.arguments.get("root_rank"),
        "is_uneven": bool(call.arguments.get("output_split_sizes") or call.arguments.get("input_split_sizes")),
    }


def _code_of(reduction: Any) -> int:
    """NCCL picks its algorithm by the reduction, so a placeholder must have the same one."""
    if hasattr(reduction, "op"):
        return int(reduction.op())
    # Torch 2.9 gives kernels an opaque object, so ask the function that made it. Calls from C++, as DDP's, are sums.
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is vars(dist.distributed_c10d) and hasattr(
            options := frame.f_locals.get("opts"), "reduceOp"
        ):
            return int(options.reduceOp.op)  # type: ignore[union-attr]
    return int(dist.ReduceOp.SUM)  # type: ignore[call-overload, no-any-return]


def _shapes(tensors: Any) -> Any:
    if isinstance(tensors, Tensor):
        return {
            "shape": tensors.shape,
            "dtype": str(tensors.dtype),
            "is_cpu": tensors.is_cpu,
            "is_sparse": tensors.is_sparse,
        }
    return [_shapes(item) for item in tensors]


def _zeros(shapes: Any, device: torch.device) -> Any:
    if isinstance(shapes, list):
        return [_zeros(item, device) for item in shapes]
    options = {
        "dtype": getattr(torch, shapes["dtype"].removeprefix("torch.")),
        "device": "cpu" if shapes["is_cpu"] else device,
    }
    if shapes["is_sparse"]:  # an embedding's gradient, which has one sparse dimension
        indices = torch.empty(1, 0, dtype=torch.int64, device=options["device"])
        return torch.sparse_coo_tensor(indices, torch.empty(0, *shapes["shape"][1:], **options), shapes["shape"])
    return torch.zeros(shapes["shape"], **options)


def issue_placeholder(description: Description, group: Any, device: torch.device) -> Any:
    """Issue a collective like the one described, and return its work. If this raises, nothing was issued."""
    name = description["name"]
    if name == "barrier":
        return group.barrier()
    if description["is_uneven"]:
        raise RuntimeError("an all-to-all with uneven splits was under way, and its sizes on this rank are not known")
    tensors = _zeros(description["tensors"], device)
    method, options = method_for(group, name)
    if description["reduction"] is not None:
        reduction = dist.ReduceOp.RedOpType(description["reduction"])
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.SUM if reduction.name == "PREMUL_SUM" else reduction)
    if description["root"] is not None:
        options.rootRank = description["root"]
    if name in ("gather_", "scatter_"):  # only the root has a tensor for each rank
        many, one = (0, 1) if name == "gather_" else (1, 0)
        each = [torch.zeros_like(tensors[one][0]) for _ in range(group.size())]
        tensors[many] = [each] if group.rank() == description["root"] else []
    splits: list[list[int]] = [[], []] if name == "alltoall_base_" else []
    return method(*tensors, *splits, options)
