"""Results that a function keeps outside any module: in variables, lists and objects that it refers to."""

from __future__ import annotations

import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler, autocast
from torch.optim import Optimizer

from autobatch.data.structure import is_array, leaves
from autobatch.state.reachable import MOST_ITEMS, slots_of, variables_of

_ABSENT = object()
_SAVED_ELSEWHERE = (Tensor, nn.Module, Optimizer, GradScaler, autocast, types.MethodType)


class SavedVariables:
    """Shallow copies of the containers, objects and functions' variables among `things`.

    `owner` is the instance whose method the step is. All that it holds counts as a result. So does a counter,
    `with_counters`, and all that `schedules` hold: the dictionaries of schedulers and of parameter groups.
    """

    def __init__(
        self,
        things: Iterable[Any],
        owner: object = None,
        *,
        with_counters: bool = False,
        schedules: Sequence[dict[str, Any]] = (),
    ) -> None:
        self._owner, self._with_counters, self._schedules = owner, with_counters, schedules
        self.side_effect: str | None = None  # the first variable that `restore` found changed, and holding no result
        self._lists: list[tuple[Any, int, Any]] = []
        self._tables: list[tuple[Any, dict[Any, Any]]] = [(each, each.copy()) for each in schedules]
        self._others: list[tuple[Any, dict[str, Any]]] = []  # functions, classes and objects with slots
        for thing in things:
            if type(thing) in (list, deque) or (type(thing) is set and len(thing) <= MOST_ITEMS):
                self._lists.append((thing, len(thing), list(thing) if len(thing) <= MOST_ITEMS else None))
            elif type(thing) is types.FunctionType or isinstance(thing, type):
                self._others.append((thing, _entries_of(thing)))
            elif isinstance(thing, dict) or not isinstance(thing, _SAVED_ELSEWHERE):
                table = thing if isinstance(thing, dict) else getattr(thing, "__dict__", None)
                if isinstance(table, dict) and len(table) <= MOST_ITEMS:
                    self._tables.append((table, dict(table)))
                if slots := slots_of(thing):
                    self._others.append((thing, slots))

    def changes(self) -> list[tuple[str, bool]]:
        """For each change: a name for what was changed, and whether it now holds a result."""
        return [
            (self._name_of(holder, key), self._is_result(holder, old, new)) for holder, key, old, new in self._changes()
        ]

    def holders_of_results(self) -> list[object]:
        """The containers, functions and objects in which a result has changed."""
        return [holder for holder, _, old, new in self._changes() if self._is_result(holder, old, new)]

    def has_only_set_defaults(self) -> bool:
        """Whether each changed result is a float where there was no value, as when a configuration is completed."""
        results = [(old, new) for holder, _, old, new in self._changes() if self._is_result(holder, old, new)]
        return bool(results) and all((old is None or old is _ABSENT) and type(new) is float for old, new in results)

    def restore(self, *, only_results: bool) -> None:
        """Whole numbers and flags may count the attempts themselves, so `only_results` leaves them."""
        for holder, key, old, new in list(self._changes()):
            if not self._is_result(holder, old, new):
                self.side_effect = self.side_effect or self._name_of(holder, key)
                if only_results:
                    continue
            if isinstance(holder, types.FunctionType):
                _assign(holder, key, old)
            elif isinstance(holder, dict):
                holder.pop(key, None) if old is _ABSENT else operator.setitem(holder, key, old)
            elif isinstance(holder, list | deque | set):
                kept = list(holder)[:key] if old is None else old
                holder.clear()
                holder.update(kept) if isinstance(holder, set) else holder.extend(kept)
            else:
                delattr(holder, key) if old is _ABSENT else setattr(holder, key, old)

    def _changes(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        for items, length, saved in self._lists:
            known = set(map(id, saved or ()))
            new = list(items)[length:] if saved is None else [each for each in items if id(each) not in known]
            if new or len(items) != length:
                yield items, length, saved, new
        pairs = [(table, table, saved) for table, saved in self._tables]
        for holder, now, saved in pairs + [(each, _entries_of(each), saved) for each, saved in self._others]:
            for key, value in (dict.fromkeys(saved, _ABSENT) | dict(now.items())).items():
                if value is not (old := saved.get(key, _ABSENT)):
                    yield holder, key, old, value

    def _is_result(self, holder: Any, old: Any, value: Any) -> bool:
        """Whether the value is or holds a tensor, an array or a float, or is kept by the owner."""
        if _holds(getattr(self._owner, "__dict__", None), holder, 3) or any(holder is each for each in self._schedules):
            return True
        is_counter = type(old) is type(value) is int or (type(old) is type(holder) is list and len(old) == len(holder))
        if is_counter and self._with_counters:
            return True
        found = (leaf[0] if type(leaf) is list else leaf for _, leaf in leaves(value))
        return any(is_array(leaf) or isinstance(leaf, float) for leaf in found)

    def _name_of(self, holder: Any, key: Any) -> str:
        if not isinstance(holder, dict | list | deque | set):
            return str(key)
        tables = [saved for _, saved in (*self._others, *self._tables)]
        name = next((str(name) for table in tables for name, value in table.items() if value is holder), None)
        return name or (str(key) if isinstance(key, str) else f"a {type(holder).__name__}")


class Variables:
    """The variables that a function names, as a table that can be assigned to."""

    __slots__ = ("_function",)

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function

    def keys(self) -> Iterable[str]:
        return variables_of(self._function).keys()

    def values(self) -> Iterable[object]:
        return variables_of(self._function).values()

    def items(self) -> Iterable[tuple[str, object]]:
        return variables_of(self._function).items()

    def __setitem__(self, name: str, value: object) -> None:
        if variables_of(self._function).get(name, _ABSENT) is not value:
            _assign(self._function, name, value)


def _entries_of(thing: Any) -> dict[str, Any]:
    if isinstance(thing, types.FunctionType):
        return variables_of(thing)
    return dict(vars(thing)) if isinstance(thing, type) else slots_of(thing)


def _holds(container: Any, wanted: Any, depth: int) -> bool:
    if container is wanted or not depth or not isinstance(container, dict | list):
        return container is wanted
    items = islice(container.values() if isinstance(container, dict) else container, MOST_ITEMS)
    return any(_holds(each, wanted, depth - 1) for each in items)


def _assign(function: types.FunctionType, name: str, value: Any) -> None:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name not in cells:
        function.__globals__.pop(name) if value is _ABSENT else function.__globals__.update({name: value})
    elif value is _ABSENT:
        del cells[name].cell_contents
    else:
        cells[name].cell_contents = value
