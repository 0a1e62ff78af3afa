"""One place that sees every collective of DDP, FSDP1, FSDP2 and the user: a kernel on the `c10d` operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autobatch.errors import UnsupportedError
from autobatch.parallel.wrapper import require

_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
_OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "barrier", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", *_POINT_TO_POINT),
)


class _Operator(NamedTuple):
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


def check_interceptable() -> None:
    require(torch.ops.c10d, "collectives", " ".join(_OPERATORS))
    require(torch._C._distributed_c10d, "collectives", "_create_work_from_future")
    require(torch.library.Library, "collectives", "_destroy")
    require(dist.ProcessGroup, "collectives", "unbox")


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
    kernel = _uncompiled_kernel() if "torch._dynamo" in sys.modules else _kernel
    library = torch.library.Library("c10d", "IMPL")
    try:
        for name in _OPERATORS:
            library.impl(name, partial(kernel, handle, below, name), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()


def answer_locally(call: Collective) -> Any:
    """Fill the outputs as if every rank held this rank's values. The memory is right; the values mean nothing."""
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
