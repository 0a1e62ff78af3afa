"""Intercepting every collective of DDP, FSDP and the user, through the private names of torch.distributed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autobatch.errors import UnsupportedError
from autobatch.torch_internals import dynamo, require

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
    require(torch, "library.Library._destroy ops.c10d.barrier.default._schema")
    require(dist.ProcessGroup, "unbox _get_backend _device_types")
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


def wait_for_gloo(group: Any) -> None:
    """A barrier that, unlike the group's own, allocates nothing."""
    group._get_backend(torch.device("cpu")).barrier().wait()


def method_for(group: Any, name: str) -> tuple[Callable[..., Any], Any]:
    """The group's method that issues this operator, and default options for it."""
    method, options_class = _METHODS[name]
    require(group, method)
    return getattr(group, method), getattr(torch._C._distributed_c10d, options_class)()


def _kernel(handle: Callable[[Collective], Any], below: Any, name: str, keys: Any, *arguments: Any) -> Any:
    if name in _POINT_TO_POINT:
        raise UnsupportedError(
            "The step sends tensors from rank to rank, as pipeline parallelism does. autobatch cannot recover that."
        )
    return handle(Collective(name, keys & below, arguments))


@cache
def _uncompiled_kernel() -> Any:
    """Called from inside a compiled model, the kernel would be compiled too."""
    return torch.compiler.disable(_kernel)


@contextmanager
def intercepted(handle: Callable[[Collective], Any]) -> Iterator[None]:
    """Pass every collective of this process, from any thread, to `handle`."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    kernel = _uncompiled_kernel() if dynamo() else _kernel
    library = torch.library.Library("c10d", "IMPL")
    try:
        for name in _OPERATORS:
            library.impl(name, partial(kernel, handle, below, name), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
