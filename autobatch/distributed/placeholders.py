"""Placeholder collectives: full of zeros, and issued only so that the ranks waiting in the real one can go on."""

from __future__ import annotations

import inspect
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autobatch.distributed.collectives import Collective, backend_for, flattened, method_for, reduction_for

Description = dict[str, Any]


class Missing(NamedTuple):
    """A collective that this rank has yet to issue, as some ranks of its group described it."""

    position: int
    group: Any
    descriptions: dict[int, Description]


def describe(call: Collective) -> Description:
    """Plain data, from which any rank of the group can issue the same collective."""
    reduction = call.arguments.get("reduce_op")
    splits = [list(call.arguments.get(name) or ()) for name in ("output_split_sizes", "input_split_sizes")]
    return {
        "name": call.name,
        "tensors": _shapes(call.tensors),
        "reduction": None if reduction is None else _code_of(reduction),
        "root": call.arguments.get("root_rank"),
        "is_cpu": all(tensor.is_cpu for tensor in flattened(call.tensors)),
        "splits": splits,
        "is_uneven": any(splits) or (call.name == "alltoall_" and len({t.shape for t in flattened(call.tensors)}) > 1),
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
        return {"shape": tensors.shape, "dtype": str(tensors.dtype).removeprefix("torch."), "sparse": tensors.is_sparse}
    return [_shapes(item) for item in tensors]


def _zeros(shapes: Any, device: torch.device) -> Any:
    if isinstance(shapes, list):
        return [_zeros(item, device) for item in shapes]
    options = {"dtype": getattr(torch, shapes["dtype"]), "device": device}
    if shapes["sparse"]:  # an embedding's gradient, which has one sparse dimension
        indices = torch.empty(1, 0, dtype=torch.int64, device=device)
        return torch.sparse_coo_tensor(indices, torch.empty(0, *shapes["shape"][1:], **options), shapes["shape"])
    return torch.zeros(shapes["shape"], **options)


def catch_up(
    missing: list[Missing], device: torch.device, make_room: Callable[[], None], is_lost: Callable[[], bool]
) -> None:
    """Issue placeholders, one at a time in each group. No group waits for another, since their order is not known."""
    queues: dict[Any, deque[Missing]] = defaultdict(deque)
    for each in missing:
        queues[each.group].append(each)
    running: dict[Any, Callable[[], bool]] = {}
    while (running or any(queues.values())) and not is_lost():
        running = {group: is_done for group, is_done in running.items() if not is_done()}
        if not (ready := [queue for group, queue in queues.items() if queue and group not in running]):
            time.sleep(0.0002)
            continue
        _, group, descriptions = min(ready, key=lambda queue: queue[0].position).popleft()
        try:
            running[group] = _start(descriptions, group, device)
        except RuntimeError:  # memory is still short
            make_room()
            running[group] = _start(descriptions, group, device)


def _start(descriptions: dict[int, Description], group: Any, device: torch.device) -> Callable[[], bool]:
    """Issue a placeholder. Returns a function that says, without blocking, whether it has finished."""
    work = issue_placeholder(descriptions, group, device)
    if not next(iter(descriptions.values()))["is_cpu"] and backend_for(group, device.type) == "nccl":
        return lambda: bool(work.is_completed())

    def wait() -> None:  # some of gloo's works finish only in here
        with suppress(RuntimeError):  # the result is of no use, and the vote that follows shows a lost rank
            work.wait()

    (thread := threading.Thread(target=wait, daemon=True)).start()
    return lambda: not thread.is_alive()


def issue_placeholder(descriptions: dict[int, Description], group: Any, device: torch.device) -> Any:
    """Issue a collective like the one described, and return its work. If this raises, nothing was issued."""
    description = next(iter(descriptions.values()))
    name, shapes, splits = description["name"], description["tensors"], description["splits"]
    device = torch.device("cpu") if description["is_cpu"] else device
    if name == "barrier":
        options = dist.BarrierOptions()
        options.device = device
        return group.barrier(options)
    if any(each["is_uneven"] for each in descriptions.values()):
        shapes, splits = _own_parts(descriptions, group)
    elif name in ("allgather_", "reduce_scatter_"):  # the parts may differ in size, and this rank has its own
        many, one = (0, 1) if name == "allgather_" else (1, 0)
        shapes[one] = [parts[group.rank()] for parts in shapes[many]]
    tensors = _zeros(shapes, device)
    method, options = method_for(group, name)
    if description["reduction"] is not None:
        options.reduceOp = reduction_for(description["reduction"])
    if description["root"] is not None:
        options.rootRank = description["root"]
    if name in ("gather_", "scatter_"):  # only the root has a tensor for each rank
        many, one = (0, 1) if name == "gather_" else (1, 0)
        each = [torch.zeros_like(tensors[one][0]) for _ in range(group.size())]
        tensors[many] = [each] if group.rank() == description["root"] else []
    return method(*tensors, *(splits if name == "alltoall_base_" else ()), options)


def _own_parts(descriptions: dict[int, Description], group: Any) -> tuple[Any, list[list[int]]]:
    """For an all-to-all: take what each rank sends to this one, and send what it expects. Others exchange nothing."""
    rank, size, any_one = group.rank(), group.size(), next(iter(descriptions.values()))
    if rank in descriptions:
        return descriptions[rank]["tensors"], descriptions[rank]["splits"]
    others = [descriptions.get(other) for other in range(size)]
    if any_one["name"] == "alltoall_":
        nothing = {**any_one["tensors"][0][0], "shape": [0]}
        return [[each["tensors"][side][rank] if each else nothing for each in others] for side in (1, 0)], []

    def rows(each: Description, side: int) -> int:
        return int(each["splits"][side][rank] if each["splits"][side] else each["tensors"][side]["shape"][0] // size)

    splits = [[rows(each, side) if each else 0 for each in others] for side in (1, 0)]
    like = any_one["tensors"][0]
    return [{**like, "shape": [sum(each), *like["shape"][1:]]} for each in splits], splits
