"""Containers that lead back to themselves, as a tree's nodes do if they know their parents."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Collection
from itertools import islice
from typing import Any

from torch import Tensor

_MOST_FOLLOWED = 256  # of one container's values, whose first stand for all
_PLAIN = frozenset((Tensor, str, int, float, bool, type(None)))


def holds_itself(node: object) -> bool:
    """A walk through such a container would not end, and its copy would still be linked to the original."""
    pending, seen = [node], set()
    while pending:
        values = stored_in(pending.pop())
        if id(node) in map(id, values):
            return True
        for each in islice(values, _MOST_FOLLOWED):
            if type(each) not in _PLAIN and id(each) not in seen and not is_plain_list(each):
                seen.add(id(each))
                pending.append(each)
    return False


def stored_in(node: Any) -> Collection[Any]:
    """A container's values. Other mappings are not asked, since they may load theirs or make them without end."""
    kind = type(node)
    if kind is list or kind is tuple:
        return node  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return dict.values(node)
    if issubclass(kind, list | tuple):
        return [*list.__iter__(node)] if issubclass(kind, list) else [*tuple.__iter__(node)]
    if issubclass(kind, UserDict):
        return dict.values(vars(node).get("data", {}))
    if dataclasses.is_dataclass(kind):
        return [getattr(node, field.name, None) for field in dataclasses.fields(kind)]
    return ()


def is_plain_list(node: Any) -> bool:
    """A list of words or token ids, which is too long to visit at every step."""
    return type(node) is list and len(node) > 8 and type(node[0]) is type(node[-1]) in (str, int, float)
