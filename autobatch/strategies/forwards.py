"""Replacing a module's `forward`, such that a copy of the module still runs on its own weights."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from autobatch.patching import patched


class Forward:
    """Stands in for the module's own `forward`, and hands the calls of its shallow copies on to theirs.

    `nn.DataParallel` and meta-learning libraries make such copies, which get the stand-in with all other attributes.
    """

    def __init__(self, module: nn.Module, own: Callable[..., Any]) -> None:
        self._module, self.__wrapped__ = module, own

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        caller = None if torch.compiler.is_compiling() else _module_being_called(sys._getframe(1))
        if caller is None or caller is self._module or vars(caller).get("forward") is not self:
            return self.run(*args, **kwargs)
        own = inspect.unwrap(self, stop=lambda each: not isinstance(each, Forward))
        return type(caller).forward(caller, *args, **kwargs) if _is_from_class(own) else own(*args, **kwargs)


class _Temporary(Forward):
    """One that deep copies and pickles leave out. It looks like the module's own, for libraries that inspect that."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__(module, module.forward)
        functools.update_wrapper(self, module.forward, updated=())
        self._function, self.copies = function, WeakSet[nn.Module]()

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        own: Any = copy.deepcopy(self.__wrapped__, memo)
        if _is_from_class(own):
            self.copies.add(own.__self__)
        return own


@contextmanager
def replaced_forward(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """Inside it, calls of the module go to `function`."""
    forward = _Temporary(module, function)
    try:
        with patched(module, "forward", forward):
            yield
    finally:
        for attributes in map(vars, forward.copies):  # the attribute would keep each alive, in a reference cycle
            if _is_from_class(attributes.get("forward")):
                del attributes["forward"]


def _module_being_called(frame: types.FrameType) -> Any:
    """Only a method is told that. A stand-in must ask `nn.Module.__call__`, if that is its caller."""
    return frame.f_locals.get("self") if frame.f_globals is vars(nn.modules.module) else None


def _is_from_class(forward: Any) -> bool:
    """Whether it is the `forward` that a module gets from its class."""
    return type(forward) is types.MethodType and forward.__func__ is getattr(type(forward.__self__), "forward", None)
