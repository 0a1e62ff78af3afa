"""Shallow copies of dictionaries, lists and sets, by the thousand."""

from __future__ import annotations

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any

MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
CONTAINERS = MAPPINGS | {list, deque, set}
MOST_ITEMS = 256  # a longer container is likely to be data, which is too dear to follow, or to copy in every step
_MOST_LONG_ITEMS = 100_000
_END = object()


class SavedContainers:
    """What some containers hold, but not what that holds in turn. They are restored in place."""

    def __init__(self) -> None:
        self._flat: list[_FlatCopies] = []
        self._copies: list[tuple[Any, Any]] = []

    def add(self, containers: list[Any]) -> None:
        """Each derives from one of `CONTAINERS`, or has a mapping's `items`."""
        if not CONTAINERS.issuperset(map(type, containers)):
            self._copies += [(each, copy_of(each)) for each in containers if type(each) not in CONTAINERS]
            containers = [each for each in containers if type(each) in CONTAINERS]
        if containers:
            self._flat.append(_FlatCopies(containers))

    def containers(self) -> list[Any]:
        return [*(each for each, _ in self._copies), *(each for flat in self._flat for each in flat.containers)]

    def changed(self) -> list[tuple[Any, Any]]:
        """Each container that has changed, with its copy. A change to the copy changes what is restored."""
        for flat in [each for each in self._flat if each.may_have_changed()]:
            self._copies += flat.copies()
            self._flat.remove(flat)
        return [(container, copy) for container, copy in self._copies if differs(container, copy)]

    def discard(self, ids: Collection[int]) -> None:
        copies = chain(self._copies, *(flat.copies() for flat in self._flat))
        self._copies, self._flat = [entry for entry in copies if id(entry[0]) not in ids], []

    def restore(self) -> None:
        for container, copy in self.changed():  # torch.compile guards on the others, so they are left alone
            refill(container, copy)


class _FlatCopies:
    """Copies that share one list. An object for each would set off a full garbage collection every few steps."""

    def __init__(self, containers: list[Any]) -> None:
        self.containers = list(containers)
        self._saved = self._flattened()

    def _flattened(self) -> list[Any]:
        """For each container: its keys or items, `_END`, its values if it is a mapping, and `_END` again."""
        flat, end = list[Any](), [_END]
        for each in self.containers:
            values = each.values() if type(each) in MAPPINGS else ()
            # With no call among these lines, no other thread can run between the keys and the values.
            flat += each
            flat += end
            flat += values
            flat += end
        return flat

    def may_have_changed(self) -> bool:
        return not _are_same(self._flattened(), self._saved)

    def copies(self) -> Iterator[tuple[Any, Any]]:
        next_part = partial(takewhile, partial(operator.is_not, _END), iter(self._saved))
        for container in self.containers:
            items, values = list(next_part()), list(next_part())
            if type(container) in MAPPINGS:
                yield container, dict(zip(items, values, strict=True))
            else:
                yield container, set(items) if type(container) is set else items


def container_class(thing: object) -> Any:
    """The one of `CONTAINERS` that its class is or derives from, or None."""
    if not issubclass(kind := type(thing), (dict, list, deque, set)):
        return None
    return kind if kind in CONTAINERS else next(base for base in kind.__mro__ if base in CONTAINERS)


def length_of(container: Any) -> int:
    return int(container_class(container).__len__(container))


def affordable(containers: Iterable[Any]) -> Iterator[Any]:
    """The short ones, and the long ones for as long as they add up to few enough items to copy."""
    room = _MOST_LONG_ITEMS
    for container in containers:
        if (length := length_of(container)) <= max(room, MOST_ITEMS):
            room -= length if length > MOST_ITEMS else 0
            yield container


def copy_of(container: Any) -> Any:
    """A plain dict, set or list. A subclass's own methods are bypassed, since they may load or reorder items."""
    base = container_class(container)
    if base is None:
        return dict(container.items())
    plain, read = (dict, base.items) if base in MAPPINGS else (set if base is set else list, base.__iter__)
    # Copied in one call, a built-in container cannot be changed halfway by another thread.
    return plain(container if type(container) is base else read(container))


def values_of(container: Any) -> list[Any]:
    return list(copy.values() if type(copy := copy_of(container)) is dict else copy)


def contents_of(container: Any) -> list[Any]:
    if type(copy := copy_of(container)) is set:  # its order means nothing
        return sorted(copy, key=id)
    return [*copy, *copy.values()] if type(copy) is dict else list(copy)


def starts_with(container: Any, copy: Any) -> bool:
    """Whether it holds what its copy does, with at most further items at its end. A set has no end."""
    if type(now := copy_of(container)) is set:
        return bool(now == copy)
    parts = [(now, copy), (now.values(), copy.values())] if type(now) is dict else [(now, copy)]
    return len(now) >= len(copy) and all(all(map(operator.is_, *part)) for part in parts)


def refill(container: Any, contents: Any) -> None:
    """A mapping's own methods are used, since a subclass may keep an index beside its entries."""
    if isinstance(contents, dict):
        if hasattr(container, "clear"):  # a scripted module's table of buffers has not
            container.clear()
        for key, value in contents.items():
            container[key] = value
    else:
        base = container_class(container)
        base.clear(container)
        (base.update if base is set else base.extend)(container, contents)


def truncate(container: Any, length: int) -> None:
    base = container_class(container)
    for _ in range(length_of(container) - length):
        container.popitem() if base in MAPPINGS else base.pop(container)


def differs(container: Any, copy: Any) -> bool:
    if container_class(container):
        return length_of(container) != len(copy) or (bool(copy) and not starts_with(container, copy))
    return not _are_same(contents_of(container), contents_of(copy))


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))
