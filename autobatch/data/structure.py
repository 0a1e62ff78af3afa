"""Walking and rebuilding nested batches.

torch's pytree will not do: it takes `BatchEncoding` and unregistered dataclasses for leaves.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Path = tuple[Any, ...]


def is_array(node: object) -> bool:
    return isinstance(node, Tensor) or (hasattr(node, "__array_interface__") and hasattr(node, "ndim"))


def is_sequence(node: object) -> bool:
    """A list or a tuple whose items have no names."""
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")


def children(node: Any) -> dict[Any, Any] | None:
    """The entries of a container by key, name or index. None for a leaf."""
    kind = type(node)
    if kind is dict or kind is tuple or kind is list:  # at every step, and the checks below are slow
        return dict(node if kind is dict else enumerate(node))
    if isinstance(node, Tensor | PackedSequence):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, list | tuple):
        return dict(zip(node._fields, node, strict=True)) if hasattr(node, "_fields") else dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, entries: dict[Any, Any]) -> Any:
    """A container like `node` that holds `entries`."""
    kind = type(node)
    if kind is dict or kind is tuple or kind is list:
        return entries if kind is dict else kind(entries.values())
    if isinstance(node, Mapping):
        if not isinstance(node, MutableMapping):
            return entries
        rebuilt = copy.copy(node)
        if isinstance(node, UserDict):
            vars(rebuilt)["data"] = {}  # a subclass with its own __getstate__ may share this with its copy
        for key, value in entries.items():
            rebuilt[key] = value
        return rebuilt
    if isinstance(node, list | tuple):
        return type(node)(*entries.values()) if hasattr(node, "_fields") else type(node)(list(entries.values()))
    rebuilt = copy.copy(node)
    for name, value in entries.items():
        object.__setattr__(rebuilt, name, value)  # it may be frozen
    return rebuilt


def _is_plain_list(node: Any) -> bool:
    """A list of words or token ids, which is too long to visit at every step."""
    return type(node) is list and len(node) > 8 and type(node[0]) is type(node[-1]) in (str, int, float)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if type(node) is Tensor or _is_plain_list(node) or (entries := children(node)) is None:
        yield path, node
    else:
        for key, child in entries.items():
            yield from leaves(child, (*path, key))


def tensors_in(node: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(node) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """A copy of every container, with `function` applied to what they hold."""
    if _is_plain_list(node):
        return list(node)
    if type(node) is Tensor or (entries := children(node)) is None:
        return function(node)
    return rebuild(node, {key: map_leaves(function, child) for key, child in entries.items()})


def moved_to(device: torch.device, batch: Any) -> Any:
    def move(leaf: Any) -> Any:
        return leaf.to(device) if hasattr(leaf, "to") and not isinstance(leaf, torch.nn.Module) else leaf

    return map_leaves(move, batch)


def name_of(path: Path, root: str = "batch") -> str:
    return root + "".join(f"[{key!r}]" for key in path)
