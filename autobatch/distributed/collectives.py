"""Intercepting every collective of DDP, FSDP and the user, through the private names of torch.distributed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autobatch.errors import UnsupportedError
from autobatch.torch_internals import require

_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
_METHODS = {
    "allreduce_": ("allreduce", "AllreduceOptions"),
    "allreduce_coalesced_": ("allreduce_coalesced", "AllreduceCoalescedOptions"),
    "reduce_": ("reduce", "ReduceOptions"),
    "broadcast_": ("broadcast", "BroadcastOptions"),
    "gather_": ("gather", "GatherOptions"),
    "scatter_": ("scatter", "ScatterOptions"),
    "allgather_": ("allgather", "AllgatherOptions"),
    "_allgather_base_": ("_allgather_base", "AllgatherOptions"),
    "allgather_into_tensor_coalesced_": ("allgather_into_tensor_coalesced", "AllgatherOptions"),
    "alltoall_": ("alltoall", "AllToAllOptions"),
    "alltoall_base_": ("alltoall_base", "AllToAllOptions"),
    "reduce_scatter_": ("reduce_scatter", "ReduceScatterOptions"),
    "_reduce_scatter_base_": ("_reduce_scatter_base", "ReduceScatterOptions"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "ReduceScatterOptions"),
}
_OPERATORS = (*_METHODS, "barrier", *_POINT_TO_POINT)


class _Operator(NamedTuple):
    """What is needed of a `c10d` operator's schema."""

    redispatch: Callable[..., Any]
    argument_names: list[str]
    returns_tensors: bool


@cache
def _operator(name: str) -> _Operator:
    overload = getattr(torch.ops.c10d, name).default
    schema = overload._schema
    return _Operator(overload.redispatch, [argument.name for argument in schema.arguments], len(schema.returns) == 2)


class Collective:
    """A call of a `c10d` operator. Its tensors come first among the arguments, outputs before inputs."""

    def __init__(self, name: str, keys: Any, arguments: tuple[Any, ...]) -> None:
        self.name, self._operator, self._keys, self._positional = name, _operator(name), keys, arguments
        self.arguments = dict(zip(self._operator.argument_names, arguments, strict=False))
        self.group: Any = dist.ProcessGroup.unbox(self.arguments["process_group"])
        self.tensors = arguments[: self._operator.argument_names.index("process_group")]

    @property
    def is_point_to_point(self) -> bool:
        return self.name in _POINT_TO_POINT

    def refuse_point_to_point(self) -> None:
        if self.is_point_to_point:
            raise UnsupportedError(
                "The step sends tensors from rank to rank, as pipeline parallelism does. autobatch cannot recover that."
            )

    def issue(self) -> Any:
        return self._operator.redispatch(self._keys, *self._positional)

    def result(self, work: Any = None) -> Any:
        """What the operator returns, given its work. With none, the work has already finished."""
        if work is None:
            future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
            future.set_result(flattened(self.tensors[0]))
            work = torch._C._distributed_c10d._create_work_from_future(future)
        return (self.tensors[0], work.boxed()) if self._operator.returns_tensors else work.boxed()


def flattened(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else [tensor for item in tensors for tensor in flattened(item)]


def check_names() -> None:
    require(torch.ops.c10d, " ".join(_OPERATORS))
    require(torch._C, "_distributed_c10d._create_work_from_future _dispatch_keyset_full_after DispatchKey")
    require(torch, "ops.c10d.barrier.default._schema")
    require(dist.ProcessGroup, "unbox _get_backend _device_types")
    require(dist, "_make_nccl_premul_sum")
    require(dist.distributed_c10d, "_get_default_store _world.pg_names _world.pg_group_ranks")


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def group_keys() -> dict[Any, str]:
    """This rank's process groups, each with a name that is the same on its ranks and that no other group has."""
    return {group: key_of(group) for group in dist.distributed_c10d._world.pg_names}


def key_of(group: Any) -> str:
    return f"{group.group_name}@{next(iter(dist.distributed_c10d._world.pg_group_ranks[group]))}"


def timeout_of(group: Any) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout)


def backend_for(group: Any, device_type: str) -> str | None:
    """`get_backend` answers "undefined" for a group that was made without naming one."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return next((backend for device, backend in pairs if device == device_type), None)


def abort_nccl() -> None:
    """End the collectives that wait for a lost rank. Until then, every wait for the device would block."""
    for group in group_keys():
        if backend_for(group, "cuda") == "nccl":
            group._get_backend(torch.device("cuda")).abort()


def reduction_for(code: int) -> Any:
    kind = dist.ReduceOp.RedOpType(code)
    return dist._make_nccl_premul_sum(1.0) if kind.name == "PREMUL_SUM" else dist.ReduceOp(kind)


def wait_for_gloo(group: Any) -> None:
    """A barrier that, unlike the group's own, allocates nothing."""
    group._get_backend(torch.device("cpu")).barrier().wait()


def method_for(group: Any, name: str) -> tuple[Callable[..., Any], Any]:
    """The group's method that issues this operator, and default options for it."""
    method, options_class = _METHODS[name]
    require(group, method)
    return getattr(group, method), getattr(torch._C._distributed_c10d, options_class)()


Handler = Callable[[Collective], Any]
_handlers: list[tuple[int, Handler]] = []  # with the thread that each is for, the innermost last


def _kernel(below: Any, name: str, keys: Any, *arguments: Any) -> Any:
    if _handlers:
        # Backward and communication hooks run on torch's own threads, which Python knows only as dummies.
        thread = threading.current_thread()
        for owner, handle in _handlers[::-1]:
            if owner == thread.ident or thread.name.startswith("Dummy-"):
                return handle(Collective(name, keys & below, arguments))
    return _operator(name).redispatch(keys & below, *arguments)


@cache
def _register_kernels() -> torch.library.Library:
    """They stay, since another thread may be inside one at any time. Outside `intercepted` they pass calls on."""
    check_names()
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    kernel, library = torch.compiler.disable(_kernel), torch.library.Library("c10d", "IMPL")
    for name in _OPERATORS:
        library.impl(name, partial(kernel, below, name), "BackendSelect", with_keyset=True)
    return library


@contextmanager
def intercepted(handle: Handler) -> Iterator[None]:
    """Pass this thread's collectives to `handle`, with those of its backward passes."""
    _register_kernels()
    _handlers.append(entry := (threading.get_ident(), handle))
    try:
        yield
    finally:
        _handlers.remove(entry)
