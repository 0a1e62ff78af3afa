"""One place that sees every collective of DDP, FSDP1, FSDP2 and the user: a kernel on the `c10d` operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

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


@dataclass
class Collective:
    """A call of a `c10d` operator. Its tensors come first among the arguments, outputs before inputs."""

    name: str
    arguments: tuple[Any, ...]
    issue: Callable[[], Any]

    def argument(self, name: str) -> Any:
        names = _argument_names(self.name)
        return self.arguments[names.index(name)] if name in names[: len(self.arguments)] else None

    @property
    def group(self) -> Any:
        return dist.ProcessGroup.unbox(self.argument("process_group"))

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.arguments[: _argument_names(self.name).index("process_group")]

    def result(self, work: Any = None) -> Any:
        """What the operator returns, given its work. With none, the work has already finished."""
        if work is None:
            future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
            future.set_result(flattened(self.arguments[0]))
            work = torch._C._distributed_c10d._create_work_from_future(future)
        return (self.arguments[0], work.boxed()) if len(_schema(self.name).returns) == 2 else work.boxed()


@cache
def _schema(name: str) -> Any:
    return getattr(torch.ops.c10d, name).default._schema


@cache
def _argument_names(name: str) -> list[str]:
    return [argument.name for argument in _schema(name).arguments]


def flattened(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else [tensor for item in tensors for tensor in flattened(item)]


def check_interceptable() -> None:
    require(torch.ops.c10d, "collectives", " ".join(_OPERATORS))
    require(torch._C._distributed_c10d, "collectives", "_create_work_from_future")
    require(torch.library.Library, "collectives", "_destroy")
    require(dist.ProcessGroup, "collectives", "unbox")


@contextmanager
def intercepted(handle: Callable[[Collective], Any]) -> Iterator[None]:
    """Pass every collective of this process, from any thread, to `handle`."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(name: str, keys: Any, *arguments: Any) -> Any:
        if name in _POINT_TO_POINT:
            raise UnsupportedError(
                "The step sends tensors from rank to rank, as pipeline parallelism does. autobatch cannot recover that."
            )
        operator = getattr(torch.ops.c10d, name).default
        return handle(Collective(name, arguments, partial(operator.redispatch, keys & below, *arguments)))

    library = torch.library.Library("c10d", "IMPL")
    try:
        for name in _OPERATORS:
            library.impl(name, partial(kernel, name), "BackendSelect", with_keyset=True)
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
