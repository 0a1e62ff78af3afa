"""Finding the objects that a user's function can change, by following what it refers to."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from argparse import Namespace
from collections import ChainMap, UserDict, UserList
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.state.containers import CONTAINERS, MAPPINGS, MOST_ITEMS, container_class

# The standard library's classes that hold the user's values in attributes.
HOLDERS = (types.SimpleNamespace, Namespace, UserDict, UserList, ChainMap)
_DEPTH, _SHALLOW_DEPTH = 8, 2
_MOST_OBJECTS = 100_000
# Allowed on top of such a limit, or the tables and weights of a model with many experts would use it up.
OBJECTS_PER_MODULE = 16
_STATELESS = (str, bytes, int, float, type, types.ModuleType, types.NoneType)


def objects_near(roots: Iterable[object], *, is_shallow: bool = False) -> list[object]:
    """The roots and what they refer to. A shallow search, for every step, does not enter modules or optimizers."""
    seen: dict[int, object] = {}
    level, most = list(roots), _MOST_OBJECTS
    for _ in range(_SHALLOW_DEPTH + 1 if is_shallow else _DEPTH + 1):
        following: list[object] = []
        for thing in level:
            if id(thing) in seen or type(thing) in weakref.ProxyTypes or isinstance(thing, _STATELESS):
                continue
            if isinstance(thing, nn.Module):
                most += OBJECTS_PER_MODULE
            elif len(seen) >= most:
                continue
            seen[id(thing)] = thing
            if isinstance(thing, (nn.Module, Optimizer)):
                if is_shallow:
                    continue
                level += thing.children() if isinstance(thing, nn.Module) else ()
            if isinstance(thing, types.MethodType):
                level += referents_of(thing)
            elif not isinstance(thing, Tensor):
                following += referents_of(thing)
        level = following
    return list(seen.values())


def referents_of(thing: Any) -> Iterable[object]:
    if isinstance(thing, types.MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, functools.partial):
        return thing.func, *thing.args, *thing.keywords.values(), thing.keywords
    if isinstance(thing, types.FunctionType):
        return *variables_of(thing).values(), *vars(thing).values()
    if isinstance(thing, tuple):
        return islice(thing, MOST_ITEMS)
    base = container_class(thing)
    values = list(islice((base.values if base in MAPPINGS else base.__iter__)(thing), MOST_ITEMS)) if base else []
    if type(thing) not in CONTAINERS:
        values += *slots_of(thing).values(), *vars_of(thing).values()
    # A module has a dozen empty tables of hooks.
    return [each for each in values if not _is_empty(each)] if isinstance(thing, nn.Module) else values


def _is_empty(value: object) -> bool:
    return type(value) in CONTAINERS and not value


def is_users(kind: type) -> bool:
    """Whether the attributes of such an object are the user's state."""
    return kind in HOLDERS or not is_infrastructure(kind.__module__)


def vars_of(thing: object) -> dict[str, object]:
    """The object's own `__dict__`, or an empty one. Its `__getattr__` is not asked."""
    try:
        return object.__getattribute__(thing, "__dict__")  # type: ignore[no-any-return]
    except (AttributeError, TypeError):
        return {}


def slots_of(thing: object) -> dict[str, object]:
    """The attributes that a class with `__slots__` keeps outside `__dict__`."""
    return {name: getattr(thing, name) for name in _slot_names(type(thing)) if hasattr(thing, name)}  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: type) -> list[str]:
    tables = [
        vars(base) for base in kind.__mro__ if "__slots__" in vars(base) and not is_infrastructure(base.__module__)
    ]
    return [name for table in tables for name, value in table.items() if type(value) is types.MemberDescriptorType]


def variables_of(function: types.FunctionType) -> dict[str, object]:
    """The function's defaults, the enclosing and global variables that it names, and those such as `config.step`."""
    code, namespace = function.__code__, function.__globals__
    variables = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    variables.update(function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    if not is_infrastructure(namespace.get("__name__")):
        variables.update({name: namespace[name] for name in names_in(code) if name in namespace})
        for name in [name for name, value in variables.items() if type(value) is types.ModuleType]:
            variables.update(_variables_in(variables[name], name, names_in(code)))
    return variables


def _variables_in(module: object, prefix: str, names: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    """The variables of a Python module of the user's that have these names, and those of its submodules."""
    table: dict[str, Any] = vars(module)
    if is_users_code(table.get("__file__") or "", table.get("__name__")):
        for name in filter(table.__contains__, names):
            yield f"{prefix}.{name}", (value := table[name])
            if type(value) is types.ModuleType and value.__name__ == f"{table['__name__']}.{name}":
                yield from _variables_in(value, f"{prefix}.{name}", names)


@functools.lru_cache(maxsize=1024)
def is_users_code(file: str, module_name: str | None) -> bool:
    """Whether it belongs to no installed package."""
    return not is_infrastructure(module_name) and {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


@functools.lru_cache(maxsize=1024)
def is_infrastructure(module_name: str | None) -> bool:
    """Whether a Python module is part of torch, the standard library or this one, whose state is never put back."""
    package = str(module_name).partition(".")[0]
    return package in ("torch", "autobatch") or package in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    return sum((names_in(each) for each in code.co_consts if type(each) is types.CodeType), code.co_names)
