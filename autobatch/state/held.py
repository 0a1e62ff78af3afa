"""What a search puts back beyond modules and optimizers, such as preconditioners or a moving average of the weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from autobatch.memory.storages import bytes_of, is_in_shared_memory, is_leaf, shape_of
from autobatch.state.containers import MOST_ITEMS, container_class, length_of, values_of
from autobatch.state.inventory import Inventory, own_attributes_of
from autobatch.state.objects import CODE, COLLECTIONS, is_followed
from autobatch.state.reachable import referents_of, vars_of
from autobatch.state.variables import SavedVariables
from autobatch.torch_internals import version_of

_DEPTH, _CONTAINER_DEPTH, _MOST_OBJECTS = 8, 3, 20_000
_SMALL_BYTES = 2**16


class OptimizerObjects:
    """The plain objects in optimizers and schedulers. The caller backs up the contents of `tensors`.

    Deeper ones may be a logger's or a connection's, so they are put back only if a tensor or a float has changed.
    """

    def __init__(self, optimizers: Iterable[object]) -> None:
        nearest = {id(x): x for owner in optimizers for x in _held_by(owner, _MOST_OBJECTS) if _is_object(x)}
        self._objects: list[tuple[SavedVariables, _Versions, bool]] = []
        self.tensors: list[Tensor] = []
        for thing, held in _walk(list(nearest.values()), _MOST_OBJECTS, only_objects=True):
            saved = SavedVariables.in_full([thing, *filter(container_class, held)])
            self._objects.append((saved, versions := _Versions(held), id(thing) in nearest))
            self.tensors += versions.tensors

    def restore(self) -> None:
        for saved, versions, is_nearest in self._objects:
            if is_nearest or versions.written() or saved.holders_of_results():
                saved.restore(only_results=False)


class HeldTensors:
    """The tensors in the objects, containers and variables below the modules and the `roots`.

    Users keep logs and counters of the trials in such places too, so a holder is put back only if one of its tensors
    has been written to or replaced, or if it `is_state`. The caller backs up the contents of `tensors`: those that are
    small or have a weight's shape. Any other is likely to be data.
    """

    def __init__(self, inventory: Inventory, roots: Iterable[object]) -> None:
        buffers = (each for table in inventory.buffer_tables for each in table.values() if each is not None)
        weights = [each for each in (*inventory.parameters(), *buffers) if not is_lazy(each)]
        shapes, most_items = {each.shape for each in weights}, max(len(weights), MOST_ITEMS)
        attributes = [each for module in inventory.modules for each in own_attributes_of(module).values()]
        self.holders = [Holder(thing, held, most_items) for thing, held in _walk([*roots, *attributes], most_items)]
        self.tensors = [
            each
            for holder in self.holders
            for each in holder.versions.tensors
            if (shape_of(each) in shapes or bytes_of([each]) <= _SMALL_BYTES) and not is_in_shared_memory(each)
        ]

    def written(self) -> list[Tensor]:
        return [each for holder in self.holders for each in holder.versions.written()]

    def restore(self) -> None:
        for holder in [each for each in self.holders if each.is_state or each.has_changed_a_tensor()]:
            holder.saved.restore(only_results=False)


class Holder:
    """An object, a container or a function, and what it held when the search began."""

    def __init__(self, thing: object, held: list[object], most_items: int) -> None:
        self._thing, self._held, self._most_items = thing, held, most_items
        self.versions = _Versions(held)
        self.saved = SavedVariables.in_full([thing]) if held else SavedVariables([thing])
        self.is_state: bool | None = None  # whether later steps use what it gains, once that is known

    def gained(self) -> list[object]:
        before = set(map(id, self._held))
        return [each for each in _held_by(self._thing, self._most_items) if id(each) not in before]

    def has_changed_a_tensor(self) -> bool:
        if not self.versions.tensors:
            return False
        if self.versions.written():
            return True
        before = {id(each): each for each in self.versions.tensors}
        now = {id(each): each for each in _tensors_among(_held_by(self._thing, self._most_items))}
        gone = {shape_of(before[key]) for key in before.keys() - now.keys()}
        return any(shape_of(now[key]) in gone for key in now.keys() - before.keys())


class _Versions:
    """The version counters of the tensors among `things`."""

    def __init__(self, things: Iterable[object]) -> None:
        self.tensors = _tensors_among(things)
        self._versions = list(map(version_of, self.tensors))

    def written(self) -> list[Tensor]:
        return [each for each, version in zip(self.tensors, self._versions, strict=True) if version_of(each) != version]


def _walk(level: list[object], most_items: int, *, only_objects: bool = False) -> Iterator[tuple[object, list[object]]]:
    """Each thing at or below these, with what it holds."""
    seen, is_entered = dict[int, object](), _is_object if only_objects else is_followed
    for _ in range(_DEPTH):
        new = {id(each): each for each in map(undecorated, level) if id(each) not in seen and is_entered(each)}
        level = []
        for key, thing in islice(new.items(), max(_MOST_OBJECTS - len(seen), 0)):
            seen[key] = thing
            level += (held := list(_held_by(thing, most_items)))
            yield thing, held


def _held_by(thing: Any, most_items: int, depth: int = _CONTAINER_DEPTH) -> Iterator[object]:
    """What it holds, itself or in its containers. A container of more than `most_items` is taken for data."""
    if container_class(thing):
        values: Iterable[object] = values_of(thing) if length_of(thing) <= most_items else ()
    elif isinstance(thing, tuple):
        values = thing if tuple.__len__(thing) <= most_items else ()
    else:
        values = vars(thing).values() if isinstance(thing, type) else referents_of(thing)
    for value in values:
        yield value
        if depth and issubclass(type(value), COLLECTIONS):
            yield from _held_by(value, most_items, depth - 1)


def undecorated(thing: object) -> object:
    """The function inside a decorated step, and anything else as it is."""
    return vars_of(thing).get("__wrapped__", thing) if callable(thing) and not is_followed(thing) else thing


def _is_object(thing: object) -> bool:
    return is_followed(thing) and not issubclass(type(thing), COLLECTIONS + CODE)


def _tensors_among(things: Iterable[Any]) -> list[Tensor]:
    """Those that are trained are left out, since the inventory has them."""
    tensors = (each for each in things if issubclass(type(each), Tensor) and not is_lazy(each))
    return [each for each in tensors if not ((each.requires_grad and is_leaf(each)) or each.is_inference())]
