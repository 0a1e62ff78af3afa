"""Which value each attribute and container of an object holds, so that it can be made to hold it again."""

from __future__ import annotations

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from autobatch.memory.storages import dense_parts, is_leaf

_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_COLLECTIONS = (list, deque, set)


class Bindings:
    """Follows plain containers, and stops at any other object. Restores in place, so that aliases stay aliases."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._attributes: list[tuple[object, str, object]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor, bool]] = []

    def add_object(self, owner: object) -> None:
        self.add_attribute(owner, "__class__")  # a lazy module changes its class
        if hasattr(owner, "__dict__"):
            self.add(vars(owner))
        for name in getattr(type(owner), "__slots__", ()):
            if not name.startswith("__") and hasattr(owner, name):
                self.add_attribute(owner, name)

    def add_attribute(self, owner: object, name: str) -> None:
        self._attributes.append((owner, name, getattr(owner, name)))
        self.add(getattr(owner, name))

    def add(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, Tensor):
            self._seen[id(value)] = value
            if is_leaf(value):
                self._attributes.append((value, "__class__", type(value)))
                self._tensors.append((value, value.data, value.requires_grad))
        elif type(value) in _MAPPINGS + _COLLECTIONS or type(value) is tuple:
            self._seen[id(value)] = value
            if type(value) is not tuple:
                self._containers.append((value, _contents(value)))
            for item in value.values() if isinstance(value, dict) else value:
                self.add(item)

    def tensors(self) -> list[Tensor]:
        return [data for _, data, _ in self._tensors]

    def restore(self) -> None:
        for container, contents in self._containers:
            now = _contents(container)
            # Left alone if unchanged, because torch.compile guards on these dictionaries.
            if len(now) != len(contents) or not all(map(operator.is_, now, contents)):
                _refill(container, contents)
        for owner, name, value in self._attributes:
            if getattr(owner, name) is not value:
                setattr(owner, name, value)
        for tensor, data, requires_grad in self._tensors:
            if torch.nn.parameter.is_lazy(tensor) or _placement(tensor) != _placement(data):
                tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _placement(tensor: Tensor) -> list[object]:
    return [(part.untyped_storage()._cdata, part.storage_offset(), part.shape) for part in dense_parts(tensor)]
