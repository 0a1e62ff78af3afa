"""Shallow copies of dictionaries, lists and sets, by the thousand."""

from __future__ import annotations

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any

MAPPINGS = frozenset({dict, OrderedDict, defaultdict, Counter})
CONTAINERS = MAPPINGS | {list, deque, set}
_END = object()


class SavedContainers:
    """What some containers hold, but not what that holds in turn. They are restored in place."""

    def __init__(self) -> None:
        self._flat: list[_FlatCopies] = []
        self._copies: list[tuple[Any, Any]] = []

    def add(self, containers: list[Any]) -> None:
        """Each is one of `CONTAINERS`, or has a mapping's `keys`, `values` and `items`."""
        if not CONTAINERS.issuperset(map(type, containers)):
            self._copies += [(each, dict(each.items())) for each in containers if type(each) not in CONTAINERS]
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
        return [(container, copy) for container, copy in self._copies if _differ(container, copy)]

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


def values_of(container: Any) -> list[Any]:
    return list(container.values() if hasattr(container, "keys") else container)


def contents_of(container: Any) -> list[Any]:
    if type(container) is set:  # its copy may have another order
        return sorted(container, key=id)
    return [*container.keys(), *container.values()] if hasattr(container, "keys") else list(container)


def refill(container: Any, contents: Any) -> None:
    if hasattr(container, "clear"):  # a scripted module's table of buffers has not
        container.clear()
    if isinstance(contents, dict):
        for key, value in contents.items():
            container[key] = value
    else:
        container.update(contents) if isinstance(container, set) else container.extend(contents)


def _differ(container: Any, copy: Any) -> bool:
    if type(container) in CONTAINERS and not (container or copy):  # as most of a module's tables of hooks are
        return False
    return not _are_same(contents_of(container), contents_of(copy))


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))
