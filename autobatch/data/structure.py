"""Walking and rebuilding nested batches.

torch's pytree will not do: it takes `BatchEncoding` and unregistered dataclasses for leaves.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from autobatch.data.containers import is_tensor_dict
from autobatch.data.cycles import holds_itself, is_plain_list
from autobatch.data.metadata import collated_rows, has_metadata_for_rows

Path = tuple[Any, ...]
_MANY_SAMPLES = 256
_LENGTHS = (list.__len__, tuple.__len__)


def attribute_of(node: object, name: str) -> Any:
    """None if it has none. `__getattr__` is not asked, since a configuration's may raise or answer to any name."""
    try:
        return object.__getattribute__(node, name)
    except AttributeError:
        return None


def is_array(node: object) -> bool:
    return isinstance(node, Tensor) or (hasattr(type(node), "ndim") and hasattr(type(node), "__array_interface__"))


def is_sequence(node: object) -> bool:
    """A list or a tuple whose items have no names, and whose length is their number."""
    return getattr(kind := type(node), "__len__", None) in _LENGTHS and not hasattr(kind, "_fields")


def children(node: Any) -> dict[Any, Any] | None:
    """The entries of a container by key, name or index. None for a leaf."""
    kind = type(node)
    if kind is tuple or kind is list:  # at every step, and the checks below are slow
        return dict(enumerate(node))
    if kind is dict:
        return None if holds_itself(node) else dict(node)
    if isinstance(node, Tensor | PackedSequence) or is_tensor_dict(node) or holds_itself(node):
        return None
    if isinstance(node, Mapping):
        try:
            return dict(node.items())
        except Exception:  # such as a configuration with a missing value, which the step may never ask for
            return None
    if isinstance(node, list | tuple):
        return dict(zip(node._fields, node, strict=True)) if hasattr(node, "_fields") else dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (field.name for field in dataclasses.fields(node))
        return {name: getattr(node, name) for name in names if hasattr(node, name)}  # `init=False` may leave one unset
    return None


def rebuild(node: Any, entries: dict[Any, Any]) -> Any:
    """A container like `node` that holds `entries`."""
    kind = type(node)
    if kind is dict or kind is tuple or kind is list:
        return entries if kind is dict else kind(entries.values())
    if isinstance(node, Mapping):
        return _mapping_like(node, entries)
    if isinstance(node, list | tuple):
        return _sequence_like(node, list(entries.values()))
    rebuilt = copy.copy(node)
    for name, value in entries.items():
        object.__setattr__(rebuilt, name, value)  # it may be frozen
    return rebuilt


def select_rows(node: Any, rows: slice | list[int], axis: int = 0) -> Any:
    """These rows of an array, a list or a tuple, with its class and attributes. A slice of a tensor is a view."""
    if is_sequence(node):
        return _sequence_like(node, node[rows] if isinstance(rows, slice) else [node[row] for row in rows])
    if isinstance(rows, list) and axis == 0 and has_metadata_for_rows(node):
        return tensor_like(node, collated_rows(node, rows))
    return tensor_like(node, node[(*[slice(None)] * axis, rows)])


def _mapping_like(node: Mapping[Any, Any], entries: dict[Any, Any]) -> Any:
    """One that is read-only stays itself if it holds these already, and otherwise becomes a dictionary."""
    if isinstance(node, MutableMapping):
        with suppress(Exception):  # a frozen one refuses with an error of its own choice
            rebuilt = copy.copy(node)
            if isinstance(node, UserDict):
                vars(rebuilt)["data"] = {}  # a subclass with its own __getstate__ may share this with its copy
            for key, value in entries.items():
                rebuilt[key] = value
            return rebuilt
    return node if _contents(node) == _contents(entries) else entries


def _contents(node: Any) -> list[tuple[Path, object]]:
    return [(path, leaf if isinstance(leaf, list | str | int | float) else id(leaf)) for path, leaf in leaves(node)]


def _sequence_like(node: Any, items: Sequence[Any]) -> Any:
    """A list or a tuple of these items, with the class and attributes of `node`."""
    attributes = attribute_of(node, "__dict__")
    if attributes is None and not (isinstance(node, tuple) and hasattr(type(node), "__slots__")):
        return type(node)(items)
    # A subclass's own constructor may take other arguments.
    rebuilt: Any = tuple.__new__(type(node), items) if isinstance(node, tuple) else list.__new__(type(node))
    if isinstance(rebuilt, list):
        list.extend(rebuilt, items)
    if attributes:
        vars(rebuilt).update(attributes)
    return rebuilt


def tensor_like(original: Any, part: Any) -> Any:
    """A slice or a copy of a tensor, with the class and attributes that it lost. torchvision's transforms read them."""
    if not isinstance(original, Tensor) or isinstance(original, torch.nn.Parameter):
        return part
    is_subclass = type(original) is not Tensor
    if is_subclass and type(part) is Tensor:
        part = part.as_subclass(type(original))
    for name, value in vars(original).items():
        if is_subclass or not name.startswith("_"):  # torch's own marks, as for dynamic shapes, are private
            vars(part).setdefault(name, value)
    return part


def leaves(node: Any, path: Path = (), *, skips_samples: bool = False) -> Iterator[tuple[Path, Any]]:
    """With `skips_samples`, the first items of a long list stand for all."""
    if skips_samples and type(node) is list and len(node) > _MANY_SAMPLES:
        node = node[:_MANY_SAMPLES]
    if type(node) is Tensor or is_plain_list(node) or (entries := children(node)) is None:
        yield path, node
    else:
        for key, child in entries.items():
            yield from leaves(child, (*path, key), skips_samples=skips_samples)


def node_at(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key] if is_sequence(node) else (children(node) or {})[key]
    return node


def with_own_containers(node: Any) -> Any:
    """A copy of the containers that shares their leaves. Of a long list, only the list and its dictionaries."""
    if type(node) is Tensor:
        return node
    if type(node) is list and len(node) > _MANY_SAMPLES:
        if set(map(type, node)) != {dict}:
            return list(node)
        if any(map(holds_itself, node[:_MANY_SAMPLES])):
            return [each if holds_itself(each) else each.copy() for each in node]
        return list(map(dict.copy, node))
    if is_plain_list(node) or (entries := children(node)) is None:
        return list(node) if type(node) is list else node.copy() if is_tensor_dict(node) else node
    return rebuild(node, {key: with_own_containers(child) for key, child in entries.items()})


def tensors_in(node: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(node) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """A copy of every container, with `function` applied to what they hold."""
    once = once_for_each_array(function)
    return map_with_paths(lambda _, leaf: once(leaf), node)


def map_with_paths(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    if is_plain_list(node):
        return list(node)
    if type(node) is Tensor or (entries := children(node)) is None:
        return function(path, node)
    return rebuild(node, {key: map_with_paths(function, child, (*path, key)) for key, child in entries.items()})


def once_for_each_array(function: Callable[..., Any]) -> Callable[..., Any]:
    """Given the same array and further arguments again, the function returns the same object.

    A tensor that is passed twice must stay one tensor, because code such as `nn.MultiheadAttention` tests for that.
    """
    results: dict[object, tuple[Any, Any]] = {}  # with the array, so that its id is not used again

    def call(leaf: Any, *others: Hashable) -> Any:
        if not is_array(leaf):
            return function(leaf, *others)
        if (key := (id(leaf), *others)) not in results:
            results[key] = leaf, function(leaf, *others)
        return results[key][1]

    return call


def moved_to(device: torch.device, batch: Any) -> Any:
    def move(leaf: Any) -> Any:
        return leaf.to(device) if hasattr(leaf, "to") and not isinstance(leaf, torch.nn.Module) else leaf

    return map_leaves(move, batch)


def name_of_input(path: Path) -> str:
    """For a path in `(batch, args, kwargs)`."""
    return name_of(path[1:], ("batch", "args", "kwargs")[path[0]])


def name_of(path: Path, root: str = "batch") -> str:
    return root + "".join(f"[{key!r}]" for key in path)
