"""Results that a function keeps outside any module: in variables, lists and objects that it refers to."""

from __future__ import annotations

import operator
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress, filterfalse, islice
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler, autocast
from torch.distributions import Distribution
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from autobatch.data.structure import is_array, leaves, tensors_in
from autobatch.state.arrays import is_ndarray
from autobatch.state.containers import (
    CONTAINERS,
    MAPPINGS,
    MOST_ITEMS,
    container_class,
    copy_of,
    differs,
    length_of,
    refill,
    starts_with,
    truncate,
    values_of,
)
from autobatch.state.reachable import is_users, referents_of, slots_of, variables_of, vars_of

_ABSENT, _RESULTS_DEPTH = object(), 3
_ITEMS, _LENGTH = object(), object()  # in place of a key, for a change to a container as a whole
_PLAIN = (int, float, str, types.NoneType)
_FLAGS = ((bool, bool), (types.NoneType, RemovableHandle))
_SAVED_ELSEWHERE = (Tensor, nn.Module, Optimizer, GradScaler, autocast, types.MethodType)


class SavedVariables:
    """Shallow copies of the containers, objects and functions' variables among `things`.

    `owner` is the instance whose method the step is. All that it holds counts as a result. So does a counter,
    `with_counters`, a flag or a hook's handle in place of `None`, `with_flags`, and all that `schedules` hold: the
    dictionaries of schedulers and of parameter groups. Of a long container only the length is saved, unless it is
    among `long_ids`.
    """

    def __init__(
        self,
        things: Iterable[Any],
        owner: object = None,
        *,
        with_counters: bool = False,
        with_flags: bool = False,
        schedules: Sequence[dict[str, Any]] = (),
        long_ids: Collection[int] = (),
    ) -> None:
        self._owner, self._with_counters, self._schedules = owner, with_counters, schedules
        self._with_flags = with_flags
        self.side_effect: str | None = None  # the first variable that `restore` found changed, and holding no result
        self._lengths: list[tuple[Any, int]] = []
        self._lists: list[tuple[Any, Any]] = []  # and deques and sets
        self._tables: list[tuple[Any, dict[Any, Any]]] = [(each, each.copy()) for each in schedules]
        self._others: list[tuple[Any, dict[str, Any]]] = []  # functions, classes and objects with slots
        for thing in filterfalse(_is_a_guards, things):
            if base := container_class(thing):
                if length_of(thing) <= MOST_ITEMS or id(thing) in long_ids:
                    (self._tables if base in MAPPINGS else self._lists).append((thing, copy_of(thing)))
                elif base is not set:
                    self._lengths.append((thing, length_of(thing)))
            if type(thing) is types.FunctionType or isinstance(thing, type):
                self._others.append((thing, _entries_of(thing)))
            if not (type(thing) in CONTAINERS or isinstance(thing, (type, *_SAVED_ELSEWHERE))):
                if isinstance(table := vars_of(thing), dict) and len(table) <= MOST_ITEMS:
                    self._tables.append((table, copy_of(table)))
                if slots := slots_of(thing):
                    self._others.append((thing, slots))

    @classmethod
    def in_full(cls, things: Sequence[Any]) -> SavedVariables:
        """With copies of the containers among them, however long they are."""
        return cls(things, long_ids=set(map(id, things)))

    def changes(self) -> list[tuple[str, bool]]:
        """For each change: a name for what was changed, and whether it now holds a result."""
        return [
            (self._name_of(holder, key), self._is_result(holder, old, new)) for holder, key, old, new in self._changes()
        ]

    def holders_of_results(self) -> list[object]:
        """The containers, functions and objects in which a result has changed."""
        return [holder for holder, _, old, new in self._changes() if self._is_result(holder, old, new)]

    def new_results(self) -> list[str]:
        """Names for those that have not merely been let go, as leftovers of an evaluation are."""
        changes = self._changes()
        return [
            self._name_of(holder, key) for holder, key, old, new in changes if self._is_new_result(holder, old, new)
        ]

    def changed_values(self) -> list[str]:
        """Names for the numbers, flags and objects that have been set, and for lists that have gained floats."""
        return [self._name_of(holder, key) for holder, key, old, new in self._changes() if _is_new_value(key, old, new)]

    def has_lost_an_object(self) -> bool:
        """Whether anything but a plain value has been replaced or taken out."""
        return any(
            not starts_with(holder, old) if key is _ITEMS else not (old is _ABSENT or isinstance(old, _PLAIN))
            for holder, key, old, _ in self._changes()
        )

    def has_only_set_defaults(self) -> bool:
        """Whether each new result is a flag, or a float where there was none, as when a configuration is completed."""
        results = [(old, new) for holder, _, old, new in self._changes() if self._is_new_result(holder, old, new)]
        return all(
            type(old) is type(new) is bool or ((old is None or old is _ABSENT) and type(new) is float)
            for old, new in results
        )

    def has_only_grown(self) -> bool:
        """Whether the containers that have a copy are as they were, but for further items at their end."""
        return all(starts_with(container, saved) for container, saved in (*self._lists, *self._tables))

    def restore(self, *, only_results: bool, changed: Iterable[object] = ()) -> None:
        """Whole numbers and flags may count the attempts, so `only_results` leaves those with no result beside them.

        `changed` are further objects, arrays and tensors whose results have changed.
        """
        self._undo(list(self._changes()), only_results=only_results, changed=changed)

    @contextmanager
    def undone_at_close_of(self, stack: ExitStack) -> Iterator[None]:
        """Have `stack` undo what has changed by the end of the block, and leave what changes after it."""
        try:
            yield
        finally:
            stack.callback(self._undo, list(self._changes()), only_results=False)

    def _undo(
        self, changes: list[tuple[Any, Any, Any, Any]], *, only_results: bool, changed: Iterable[object] = ()
    ) -> None:
        reordered, are_results = set(), [self._is_result(holder, old, new) for holder, _, old, new in changes]
        # A cache's length or its `is_initialized` must go back with its tensors.
        described = self._holding([*changed, *(holder for holder, *_ in compress(changes, are_results))])
        for (holder, key, old, new), is_result in zip(changes, are_results, strict=True):
            if not (is_result or id(holder) in described):
                self.side_effect = self.side_effect or self._name_of(holder, key)
                if only_results:
                    continue
            if key is _LENGTH:
                truncate(holder, old)
            elif key is _ITEMS:
                refill(holder, old)
            elif isinstance(holder, dict):
                holder.pop(key, None) if old is _ABSENT else operator.setitem(holder, key, old)
                if new is _ABSENT:  # the entry has come back, but at the end
                    reordered.add(id(holder))
            else:
                _assign(holder, key, old)
        for table, saved in self._tables:
            if id(table) in reordered:
                now = copy_of(table)
                refill(table, {key: now[key] for key in saved | now if key in now})

    def _holding(self, things: list[object]) -> set[int]:
        """The ids of these, and of the tables that hold one. A function's variables need not belong together."""
        ids = {id(each) for each in things if not isinstance(each, types.FunctionType | type)}
        tables = self._tables if ids else ()
        return ids | {
            id(table) for table, saved in tables if any({id(x), id(vars_of(x))} & ids for x in saved.values())
        }

    def _changes(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """The holder, key, old value and new value. For a list, the new value is the items that came or moved."""
        for container, length in self._lengths:
            if length_of(container) != length:
                yield container, _LENGTH, length, values_of(container)[length:]
        for items, saved in self._lists:
            if differs(items, saved):
                now, known = copy_of(items), set(map(id, saved))
                new = [each for each in now if id(each) not in known]
                yield items, _ITEMS, saved, new if new or len(now) < len(saved) else list(now)
        pairs = [(table, copy_of(table), saved) for table, saved in self._tables]
        for holder, now, saved in pairs + [(each, _entries_of(each), saved) for each, saved in self._others]:
            for key, value in (dict.fromkeys(saved, _ABSENT) | now).items():
                if value is (old := saved.get(key, _ABSENT)) or (old is _ABSENT and _is_a_guards(value)):
                    continue
                if not (type(holder) is types.FunctionType and _is_from_import(key, now, saved)):
                    yield holder, key, old, value

    def _is_result(self, holder: Any, old: Any, value: Any) -> bool:
        """Whether a tensor, an array or a float has come or gone, or the holder is kept by the owner."""
        if self._is_new_result(holder, old, value):
            return True
        has_gone = not starts_with(holder, old) if _is_list(holder, old) else not _results_in(value)
        return has_gone and bool(_results_in(old))

    def _is_new_result(self, holder: Any, old: Any, value: Any) -> bool:
        if _holds(getattr(self._owner, "__dict__", None), holder, 3) or any(holder is each for each in self._schedules):
            return True
        has_same_length = _is_list(holder, old) and type(old) is list and len(old) == length_of(holder)
        if self._with_counters and (has_same_length or type(old) is type(value) is int):
            return True
        if self._with_flags and (type(old), type(value)) in _FLAGS:
            return True
        found = (leaf[0] if type(leaf) is list else leaf for _, leaf in leaves(value))
        # A new scheduler has set the learning rates, which go back.
        if any(is_array(leaf) or isinstance(leaf, float | LRScheduler) for leaf in found):
            return True
        # An object that is replaced counts only if its results differ, or a closed connection would come back.
        had = [] if _is_list(holder, old) else _results_in(old)
        return bool(had) and _results_in(value) not in (had, [])

    def _name_of(self, holder: Any, key: Any) -> str:
        if not isinstance(holder, dict | list | deque | set):
            return str(key)
        tables = [saved for _, saved in (*self._others, *self._tables)]
        name = next((str(name) for table in tables for name, value in table.items() if value is holder), None)
        return name or (str(key) if isinstance(key, str) else f"a {type(holder).__name__}")


class Variables:
    """The variables that a function names, or an object's slots, as a table that can be assigned to."""

    __slots__ = ("_holder",)

    def __init__(self, holder: object) -> None:
        self._holder = holder

    def items(self) -> Iterable[tuple[str, object]]:
        return _entries_of(self._holder).items()

    def __setitem__(self, name: str, value: object) -> None:
        if _entries_of(self._holder).get(name, _ABSENT) is not value:
            _assign(self._holder, name, value)


def _is_a_guards(thing: object) -> bool:
    """Whether it is the state of another decorated step, which this one calls. What that has learnt should stay."""
    return str(type(thing).__module__).startswith("autobatch.guard.")


def _is_from_import(name: str, now: dict[str, Any], saved: dict[str, Any]) -> bool:
    """Whether a variable such as `utils.table` has come with its Python module. A second import would not set it."""
    module = name.rpartition(".")[0]
    return bool(module) and (now.get(module) is not saved.get(module) or type(now.get(name)) is types.ModuleType)


def _entries_of(thing: Any) -> dict[str, Any]:
    if isinstance(thing, types.FunctionType):
        return variables_of(thing)
    return dict(vars(thing)) if isinstance(thing, type) else slots_of(thing)


def _is_new_value(key: Any, old: Any, new: Any) -> bool:
    if key is _ITEMS or key is _LENGTH:
        return any(isinstance(each, float) or is_ndarray(each) for each in new)
    return not (isinstance(old, _PLAIN) and old == new) if isinstance(new, _PLAIN) else not tensors_in(new)


def _is_list(holder: Any, old: Any) -> bool:
    """Whether a change is to a list, a deque or a set of which `old` is a copy."""
    return isinstance(holder, list | deque | set) and isinstance(old, list | set)


def _results_in(value: Any, depth: int = _RESULTS_DEPTH) -> list[object]:
    """The floats in a value, and the ids of its tensors and arrays."""
    if isinstance(value, float | Tensor) or is_ndarray(value):
        return [value if isinstance(value, float) else id(value)]
    kind = type(value)
    is_data = container_class(value) or issubclass(kind, tuple | Distribution) or is_users(kind)
    if not (depth and is_data) or issubclass(kind, (type, *_SAVED_ELSEWHERE)):
        return []
    return [result for each in referents_of(value) for result in _results_in(each, depth - 1)]


def _holds(container: Any, wanted: Any, depth: int) -> bool:
    if container is wanted or not depth or not isinstance(container, dict | list):
        return container is wanted
    items = islice(container.values() if isinstance(container, dict) else container, MOST_ITEMS)
    return any(_holds(each, wanted, depth - 1) for each in items)


def _assign(holder: object, name: str, value: Any) -> None:
    if not isinstance(holder, types.FunctionType):
        base: Any = type(holder) if isinstance(holder, type) else object  # a frozen dataclass would refuse
        base.__delattr__(holder, name) if value is _ABSENT else base.__setattr__(holder, name, value)
        return
    if "." in name:  # as in `config.step`
        module, _, attribute = name.rpartition(".")
        _assign(variables_of(holder)[module], attribute, value)
        return
    cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
    if name not in cells:
        holder.__globals__.pop(name) if value is _ABSENT else holder.__globals__.update({name: value})
    elif value is _ABSENT:
        del cells[name].cell_contents
    else:
        cells[name].cell_contents = value
