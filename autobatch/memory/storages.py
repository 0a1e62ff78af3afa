"""Finding and measuring the storages behind tensors."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import compress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.nn import UninitializedBuffer, UninitializedParameter

from autobatch.torch_internals import (
    has_storage,
    held,
    is_fake,
    is_wrapper_subclass,
    sparse_parts,
    use_count,
    without_subclasses,
    without_torch_function,
)

_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_META = torch.device("meta")
_uncounted: WeakSet[UntypedStorage] = WeakSet()


def tensor_over(buffer: Any, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A view of a Python buffer of ours. It takes nothing from torch's allocator, so `live_storages` leaves it out."""
    tensor = torch.frombuffer(buffer, dtype=dtype)
    _uncounted.add(tensor.untyped_storage())
    return tensor


def tensors_among(values: Any) -> list[Tensor]:
    """The tensors in an operator's arguments or results. It runs for every operator, where a pytree is too slow."""
    if isinstance(values, Tensor):
        return [values]
    inner = values.values() if isinstance(values, dict) else values if isinstance(values, list | tuple) else ()
    return [tensor for value in inner for tensor in tensors_among(value)]


@lru_cache(maxsize=256)
def is_ordinary(kind: type[Any]) -> bool:
    """Whether its instances are tensors that hold their own elements, unlike a DTensor or a lazy parameter."""
    is_tensor = issubclass(kind, Tensor) and not issubclass(kind, (UninitializedParameter, UninitializedBuffer))
    return is_tensor and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def is_ordinary_subclass(tensor: Any) -> bool:
    """Such as MONAI's `MetaTensor`, or a 4-bit weight of bitsandbytes."""
    return (kind := type(tensor)) not in _PLAIN_TENSORS and is_ordinary(kind)  # type: ignore[arg-type]


def detached(node: Any) -> Any:
    """A tensor without its graph, and without a class that would take part in each operator. Others as they are."""
    with without_subclasses():
        return node.detach() if isinstance(node, Tensor) else node


def is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view that FSDP1 left in a module, of a flat parameter that has been updated since
        return False


def clear_gradients(tensors: Iterable[Tensor]) -> None:
    for tensor in filter(is_leaf, tensors):
        tensor.grad = None


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The ordinary tensors behind a tensor: itself, a DTensor's local shard, a sparse one's indices and values."""
    is_plain = type(tensor) in _PLAIN_TENSORS and has_storage(tensor)
    return iter((tensor,)) if is_plain else _parts_of(tensor)


def _parts_of(tensor: Tensor) -> Iterator[Tensor]:
    if torch.nn.parameter.is_lazy(tensor):
        return
    if is_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from dense_parts(inner)
    elif tensor.is_sparse:
        yield from sparse_parts(tensor)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        yield from (tensor.crow_indices(), tensor.col_indices(), tensor.values())
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        yield from (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    elif has_storage(tensor) and (type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_fake(tensor)):
        yield tensor


def storages_of(tensors: Iterable[Tensor], device: torch.device | None = None) -> list[UntypedStorage]:
    """The distinct storages behind the tensors, leaving out those on other devices."""
    storages = dict.fromkeys([part.untyped_storage() for tensor in tensors for part in dense_parts(tensor)])
    return [each for each in storages if (its := each.device) != _META and (device is None or its == device)]


def bytes_of(tensors: Iterable[Tensor], device: torch.device | None = None) -> int:
    return sum(storage.nbytes() for storage in storages_of(tensors, device))


def shape_of(tensor: Tensor) -> torch.Size | None:
    """None for a nested tensor, which may refuse the question."""
    return None if tensor.is_nested else tensor.shape


def is_in_shared_memory(tensor: Tensor) -> bool:
    """Another process may write to such a tensor, and must not be rewound."""
    return any(each.device.type == "cpu" and each.is_shared() for each in storages_of([tensor]))


def local_bytes(tensors: Iterable[Tensor], device: torch.device | None = None) -> int:
    """What copies of the tensors would take on this rank: their elements, not the storages that they view."""
    return sum(part.nbytes for tensor in tensors for part in dense_parts(tensor) if device in (None, part.device))


def free_unshared(tensors: Iterable[Tensor]) -> None:
    """Shrink to nothing each storage that only these tensors use. They must not be read until it has grown back."""
    parts = {id(part): part for tensor in tensors if tensor.layout == torch.strided for part in dense_parts(tensor)}
    holders = Counter(part.untyped_storage() for part in parts.values())
    for storage, count in holders.items():
        if storage.resizable() and use_count(storage) == count:
            storage.resize_(0)


def live_storages(device: torch.device, known: Iterable[Tensor] = ()) -> list[UntypedStorage]:
    """The storage of every tensor that Python can reach. The CPU allocator keeps no count of its own.

    After `gc.freeze()`, the tensors from before it are found only if they are `known`.
    """
    with without_torch_function():
        tensors = [*known, *map(held, live_instances(Tensor))]
        gradients = [tensor.grad for tensor in tensors if is_leaf(tensor) and tensor.grad is not None]
        return [storage for storage in storages_of(tensors + gradients, device) if storage not in _uncounted]


def live_instances(*kinds: type) -> list[Any]:
    """Those that the garbage collector knows of. It runs no Python for each object, since there may be millions."""
    things, wanted = gc.get_objects(), set().union(*map(_with_subclasses, kinds))
    return list(compress(things, map(wanted.__contains__, map(type, things))))


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))
