"""Saving which values attributes and containers hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from autobatch.memory.storages import dense_parts, is_leaf, is_ordinary, shape_of
from autobatch.state.arrays import is_ndarray
from autobatch.state.containers import (
    CONTAINERS,
    MAPPINGS,
    MOST_ITEMS,
    SavedContainers,
    container_class,
    contents_of,
    refill,
    truncate,
    values_of,
)
from autobatch.state.detaching import detached_copies, has_graph
from autobatch.state.reachable import objects_near
from autobatch.state.wrapper_attributes import attributes_of
from autobatch.torch_internals import without_torch_function

_SCALARS = frozenset({int, float, bool, str, type(None)})
_FOLLOWED = CONTAINERS | {tuple}


class SavedAttributes:
    """Shallow copies of plain containers, at any depth. They are restored in place, so that aliases stay aliases.

    `tensors` and `arrays` list those that were met, whose contents the caller backs up. Unless `is_deep`, `long` lists
    the long containers, of which only the length is saved.
    """

    def __init__(self, *, is_deep: bool) -> None:
        self.tensors: list[Tensor] = []
        self.arrays: list[Any] = []
        self.long: list[Any] = []
        self._is_deep = is_deep
        self._seen: dict[int, object] = {}
        self._attributes: list[tuple[object, str, object]] = []
        self._containers = SavedContainers()
        self._lengths: list[tuple[Any, int]] = []
        self._data: list[tuple[Tensor, Tensor]] = []
        self._assignable: dict[int, tuple[Tensor, Tensor]] = {}

    def met(self) -> list[object]:
        """The containers and tensors that `add` has come across."""
        return list(self._seen.values())

    def add_object(self, owner: object) -> None:
        self.add_attribute(owner, "__class__")  # a lazy module changes its class
        if isinstance(owner, nn.Module):
            self.add_tables([table := attributes_of(owner)])
            self.add(table.values())
        elif hasattr(owner, "__dict__"):
            self.add([vars(owner)])
        for name in getattr(type(owner), "__slots__", ()):
            if not name.startswith("__") and hasattr(owner, name):
                self.add_attribute(owner, name)

    def add_attribute(self, owner: object, name: str) -> None:
        self._attributes.append((owner, name, getattr(owner, name)))
        self.add([getattr(owner, name)])

    def add_tables(self, tables: list[Any]) -> None:
        """Save these containers, but not what their values hold."""
        self._containers.add(tables)

    def add_data_of(self, tensors: Iterable[Any]) -> None:
        """Save which memory these tensors view, which an assignment to `.data` changes without writing to any."""
        with without_torch_function():
            self._assignable |= {id(each): (each, each.data) for each in tensors if is_ordinary(type(each))}  # type: ignore[arg-type]

    def forget_data(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Let go of that memory, or an optimizer that assigns to `.data` would run beside the old weights."""
        for key in list(self._assignable) if tensors is None else map(id, tensors):
            self._assignable.pop(key, None)

    def add_containers_of(self, earlier: SavedAttributes) -> None:
        """Save all that restoring `earlier` would take out of a container, however long that is."""
        grown = [each for each, length in earlier._lengths if len(each) > length]
        self._containers.add(grown + [each for each, _ in earlier._containers.changed() if container_class(each)])
        self.add(earlier.met())

    def add(self, values: Iterable[Any]) -> None:
        while followed := self._add_level(values):
            self._containers.add([each for each in followed if type(each) is not tuple])
            values = []
            for each in followed:
                values += each.values() if type(each) in MAPPINGS else each

    def _add_level(self, values: Iterable[Any]) -> list[Any]:
        """Returns the containers and tuples among them that are still to be followed."""
        followed, seen = [], self._seen
        for value in values:
            if (kind := type(value)) in _SCALARS or id(value) in seen:
                continue
            if kind in _FOLLOWED:
                seen[id(value)] = value
                if self._is_deep or len(value) <= MOST_ITEMS or kind is deque:
                    followed.append(value)
                elif kind is not tuple:
                    self.long.append(value)
                    self._lengths += [] if kind is set else [(value, len(value))]
            elif issubclass(kind, Tensor):
                seen[id(value)] = value
                self._add_tensor(value)
            elif is_ndarray(value):
                self.arrays.append(value)
        return followed

    def _add_tensor(self, tensor: Tensor) -> None:
        if is_leaf(tensor):
            self.tensors.append(tensor)
            if self._is_deep or is_lazy(tensor):
                self._attributes += [(tensor, name, getattr(tensor, name)) for name in ("__class__", "requires_grad")]
                self._data.append((tensor, tensor.data))

    def changes(self) -> Iterator[tuple[Any, Any, Any]]:
        """The key, old value and new value of each entry that differs. A list or a set counts as one entry."""
        for container, saved in self._containers.changed():
            if isinstance(saved, dict):
                pairs = ((key, saved.get(key), value) for key, value in container.items())
                yield from ((key, old, new) for key, old, new in pairs if old is not new)
                yield from ((key, old, None) for key, old in saved.items() if key not in container)
            else:
                yield None, contents_of(saved), contents_of(container)
        yield from ((None, [], [None]) for container, length in self._lengths if len(container) != length)

    def detach_replaced(self, written: Iterable[Tensor]) -> None:
        """Of the values that have been replaced since, keep copies without their graphs.

        A graph that holds this object would otherwise hold the last step's graph, and so every step's. `written`
        are the tensors that have been changed in place.
        """
        changed = self._containers.changed()
        present = _values_by_id(container for container, _ in changed)
        replaced = [x for _, saved in changed for x in values_of(saved) if id(x) not in present and has_graph(x)]
        if not replaced:
            return
        inside = {id(x) for each in objects_near(replaced) for x in (each, getattr(each, "__dict__", each))}
        if any(id(each) in inside for each in (*written, *(container for container, _ in changed))):
            return  # it was also changed in place, so a copy is not what was saved
        outside = (each for each in self._containers.containers() if id(each) not in inside)
        copies = detached_copies(replaced, shared=_values_by_id(outside))
        for _, saved in changed:
            values = [copies.get(id(value), value) for value in values_of(saved)]
            refill(saved, dict(zip(saved, values, strict=True)) if isinstance(saved, dict) else values)
        self._containers.discard(copies)
        self._seen = {key: value for key, value in self._seen.items() if key not in copies}
        self.add(copies.values())

    def restore(self) -> None:
        self._containers.restore()
        for container, length in self._lengths:
            truncate(container, length)
        for owner, name, value in self._attributes:
            if getattr(owner, name) is not value:
                setattr(owner, name, value)
        for tensor, data in self._data:
            if is_lazy(tensor) or _placement(tensor) != _placement(data):
                tensor.data = data
        for tensor, data in self._assignable.values():
            if is_other_data(tensor, data):
                tensor.data = data


def is_other_data(tensor: Tensor, data: Tensor) -> bool:
    """Whether `tensor.data = data` would give it other values. A cast or a move, as by `Module.to`, does not count."""
    is_comparable = (tensor.dtype, tensor.device) == (data.dtype, data.device) and not tensor.is_nested
    return is_comparable and _placement(tensor) != _placement(data)


def _values_by_id(containers: Iterable[Any]) -> dict[int, object]:
    return {id(value): value for container in containers for value in values_of(container)}


def _placement(tensor: Tensor) -> list[object]:
    return [(part.untyped_storage(), part.storage_offset(), shape_of(part)) for part in dense_parts(tensor)]
