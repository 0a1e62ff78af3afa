"""Telling a user's attributes from those that DDP and FSDP1 set, which must not be put back behind their backs."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator, MutableMapping, Set
from functools import cache
from types import CodeType
from typing import Any

from torch import nn

from autobatch.distributed.model import is_wrapper_module

_DDP_PACKAGES, _FSDP_PACKAGES = ("torch.nn.parallel", "torch.distributed.algorithms"), ("torch.distributed.fsdp",)


def attributes_of(module: nn.Module) -> MutableMapping[str, Any]:
    """`vars(module)`, without the attributes that torch's code for a wrapper assigns to."""
    if not is_wrapper_module(module):
        return vars(module)
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    return without(vars(module), _assigned_in_packages(_DDP_PACKAGES if is_ddp else _FSDP_PACKAGES))


def without(table: MutableMapping[str, Any], names: Set[str] | None) -> MutableMapping[str, Any]:
    return _PartOfTable(table, names) if names else table


class _PartOfTable(MutableMapping[str, Any]):
    """A view of a table that hides some names, so that saving and restoring it leaves those alone."""

    def __init__(self, table: MutableMapping[str, Any], hidden: Set[str]) -> None:
        self._table, self._hidden = table, hidden

    def __getitem__(self, name: str) -> Any:
        if name in self._hidden:
            raise KeyError(name)
        return self._table[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._table[name] = value

    def __delitem__(self, name: str) -> None:
        del self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._table if name not in self._hidden])

    def __len__(self) -> int:
        return len(self._table.keys() - self._hidden)


@cache
def _assigned_in_packages(packages: tuple[str, ...]) -> frozenset[str]:
    """Read from torch's code, because the names differ between its versions and some are set only in the first step."""
    specs: list[Any] = [
        each.__spec__ for name, each in sys.modules.copy().items() if name.rpartition(".")[0] in packages
    ]
    return frozenset(name for spec in specs for name in _assigned_in(spec.loader.get_code(spec.name)))


def _assigned_in(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _assigned_in(inner)
