"""The user's functions that a step calls, also through attributes, as in `model.loss(batch)` or `utils.mix(batch)`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from autobatch.state.containers import container_class
from autobatch.state.reachable import is_infrastructure, is_users_code, names_in, referents_of, vars_of
from autobatch.torch_internals import submodules_of

_DEPTH = 8
_CALLED_UNNAMED = ("__call__", "__wrapped__", "forward")


def functions_called_by(model: nn.Module, roots: Iterable[object]) -> list[FunctionType]:
    """It follows the attributes whose names are in the code found so far. Installed packages' code is not read."""
    one_of_each_class = {type(module): module for module in model.modules()}.values()
    level, seen = list[Any]([model, *one_of_each_class, *roots]), dict[int, object]()
    names, tables, functions = set(_CALLED_UNNAMED), dict[int, Mapping[str, Any]](), list[FunctionType]()
    for _ in range(_DEPTH):
        new, level = {id(each): each for each in level if id(each) not in seen}, []
        if not new:
            break
        seen |= new
        for thing in new.values():
            if (kind := type(thing)) is FunctionType:
                if is_users_code(thing.__code__.co_filename, thing.__globals__.get("__name__")):
                    functions.append(thing)
                    names.update(names_in(thing.__code__))
                    level += referents_of(thing)
                else:
                    level.append(vars(thing).get("__wrapped__"))
            elif kind in (MethodType, functools.partial):
                level += referents_of(thing)
            elif kind in (staticmethod, classmethod, property):
                level.append(thing.fget if kind is property else thing.__func__)
            elif container_class(thing) or kind is tuple:
                level += filter(callable, referents_of(thing))
            else:
                tables |= _tables_of(thing)
        level += [table[name] for table in tables.values() for name in sorted(names.intersection(table))]
    return functions


def _tables_of(thing: Any) -> dict[int, Mapping[str, Any]]:
    """Where its attributes are looked up, by the ids of their owners."""
    if issubclass(kind := type(thing), ModuleType):
        return {} if is_infrastructure(vars(thing).get("__name__")) else {id(thing): vars(thing)}
    bases = thing.__mro__ if issubclass(kind, type) else kind.__mro__
    tables: dict[int, Mapping[str, Any]] = {id(x): vars(x) for x in bases if not is_infrastructure(x.__module__)}
    if issubclass(kind, nn.Module):
        tables[id(submodules_of(thing))] = dict(submodules_of(thing).items())  # a scripted module's is no dictionary
    is_data = issubclass(kind, Tensor | type)
    return tables if is_data else tables | {id(thing): vars_of(thing)}
