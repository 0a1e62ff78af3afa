"""Finding what a forward pass can read or change outside its modules: globals, closures and hooks' objects."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from autobatch.state.containers import container_class
from autobatch.state.inventory import own_attributes_of
from autobatch.state.reachable import is_infrastructure, is_users, names_in, referents_of
from autobatch.state.rng import is_generator
from autobatch.state.variables import Variables
from autobatch.torch_internals import forward_hooks_of

_DEPTH = 5


def named_by(modules: Sequence[nn.Module]) -> list[object]:
    """The objects that the modules hold, and the variables that their forward passes, hooks and helpers name.

    Only functions and containers are followed, so a trainer that is named does not bring in all that it holds.
    """
    level: list[Any] = [method for kind in set[Any](map(type, modules)) for method in methods_of(kind, "forward")]
    for module in modules:
        level += *forward_hooks_of(module), *own_attributes_of(module).values()
    seen, found = {id(module): module for module in modules}, list[object]()
    for _ in range(_DEPTH):
        following: list[Any] = []
        for thing in level:
            if id(thing) not in seen:
                seen[id(thing)] = thing
                state, named = _parts(thing)
                found += state
                following += named
        level = following
    return found


def _parts(thing: Any) -> tuple[Iterable[object], Iterable[object]]:
    """What of it can change, and what to look at next."""
    kind: Any = type(thing)
    if kind is types.MethodType:
        return (), (
            thing.__self__,
            thing.__func__,
            *methods_of(thing.__self__.__class__, getattr(thing, "__name__", "")),
        )
    if kind is functools.partial:
        return (), referents_of(thing)
    if kind is types.FunctionType:
        if is_infrastructure(thing.__globals__.get("__name__")):
            return (), [thing.__wrapped__] if hasattr(thing, "__wrapped__") else ()
        return [Variables(thing), vars(thing)], referents_of(thing)
    if container_class(thing) or issubclass(kind, tuple):
        return [thing], referents_of(thing)
    if issubclass(kind, Tensor | nn.Module) or is_generator(kind):
        return [thing], ()
    if issubclass(kind, type) or not is_users(kind):
        return (), ()
    generators = [each for each in getattr(thing, "__dict__", {}).values() if is_generator(type(each))]
    return [thing, *generators], methods_of(kind, "__call__")


@functools.lru_cache(maxsize=1024)
def methods_of(kind: Any, first: str) -> list[types.FunctionType]:
    """One method of a class, and those that it names, at any depth."""
    names, methods = [first], list[Any]()
    for name in names:
        for owner in kind.__mro__:  # an overridden method may be called through `super()`
            if type(method := vars(owner).get(name)) is types.FunctionType and not is_infrastructure(owner.__module__):
                methods += method, inspect.unwrap(method)
                names += [
                    each for each in names_in(getattr(methods[-1], "__code__", method.__code__)) if each not in names
                ]
    return methods
