"""Replacing an attribute, or changing a setting of the whole process, for a while."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any
from weakref import WeakSet

from torch.compiler import is_dynamo_compiling

_ABSENT = object()
_lock = threading.RLock()
_active: WeakSet[patched] = WeakSet()  # weak, so that a patch that is never ended keeps no model alive
_order = count()
_undos: dict[Hashable, dict[int, Callable[[], object]]] = {}  # for each setting, in the order of its changes


class patched:
    """Gives an object or a Python module an attribute inside a `with` block. Patches may end in any order or thread."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._attributes, self._name, self._value = vars(owner), name, value

    def __enter__(self) -> None:
        with _lock:
            self._before, self._position = self._attributes.get(self._name, _ABSENT), next(_order)
            _active.add(self)
            self._attributes[self._name] = self._value

    def __exit__(self, *_: object) -> None:
        with _lock:
            _active.discard(self)
            same = (other for other in _active if other._attributes is self._attributes and other._name == self._name)
            if later := [other for other in same if other._position > self._position]:
                min(later, key=lambda other: other._position)._before = self._before
            elif self._before is _ABSENT:
                self._attributes.pop(self._name, None)
            else:
                self._attributes[self._name] = self._before


@contextmanager
def changed_setting(name: Hashable, change: Callable[[], Callable[[], object]]) -> Iterator[None]:
    """`change()` makes the change and returns what undoes it. As with patches, changes may end in any order."""
    with _lock:
        undos, position = _undos.setdefault(name, {}), next(_order)
        undos[position] = change()
    try:
        yield
    finally:
        with _lock:
            undo = undos.pop(position)
            if later := [each for each in undos if each > position]:
                undos[later[0]] = undo  # its own would bring this change back
            else:
                undo()


def wrap(patches: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Until `patches` is closed, calls of the owner's method go to `wrapper(method, ...)`."""
    method = getattr(owner, name)
    patches.enter_context(
        patched(owner, name, functools.update_wrapper(functools.partial(wrapper, method), method, updated=()))
    )


def for_this_thread(hook: Callable[..., None]) -> Callable[..., None]:
    """A module's hook that ignores the calls of other threads, which may share the model, as in a server.

    It also does nothing while it is being compiled, as it is for a module in a branch of `torch.cond`.
    """
    thread = threading.get_ident()
    return lambda *args: hook(*args) if not is_dynamo_compiling() and threading.get_ident() == thread else None
