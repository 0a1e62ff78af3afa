"""Finding the state that a user's function can change, by following what it refers to."""

from __future__ import annotations

import functools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autobatch.memory.storages import is_leaf
from autobatch.recovery.randomness import is_generator

_DEPTH = 8
# A longer container is data, not a collection of models.
_MOST_ITEMS = 256
_MOST_OBJECTS = 100_000


def stateful_objects(roots: Iterable[object]) -> list[object]:
    """Modules, optimizers, schedulers, gradient scalers, generators and trainable tensors near the roots."""
    return list(filter(_is_stateful, _objects_near(roots)))


def tensors_near(roots: Iterable[object]) -> list[Tensor]:
    return [thing for thing in _objects_near(roots) if isinstance(thing, Tensor)]


def _objects_near(roots: Iterable[object]) -> list[object]:
    pending = deque((root, 0) for root in roots)
    seen: dict[int, object] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        thing, depth = pending.popleft()
        if id(thing) in seen or isinstance(thing, str | bytes | int | float | type | types.ModuleType | None):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, nn.Module):
            pending.extend((child, depth) for child in thing.children())
        if depth < _DEPTH and not isinstance(thing, Tensor):
            pending.extend((referent, depth + 1) for referent in _referents(thing))
    return list(seen.values())


def _is_stateful(thing: object) -> bool:
    if isinstance(thing, Tensor):
        return thing.requires_grad and is_leaf(thing)
    return isinstance(thing, nn.Module | Optimizer | LRScheduler | torch.amp.GradScaler) or is_generator(thing)


def _referents(thing: object) -> Iterator[object]:
    if isinstance(thing, types.MethodType):
        yield from (thing.__self__, thing.__func__)
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, types.FunctionType):
        yield from _used_by(thing)
    elif isinstance(thing, dict):
        yield from islice(dict.values(thing), _MOST_ITEMS)
    elif type(thing) in (list, set, deque) or isinstance(thing, tuple):
        yield from islice(thing, _MOST_ITEMS)  # type: ignore[call-overload]
    else:
        with suppress(AttributeError, TypeError):
            values = object.__getattribute__(thing, "__dict__").values()
            yield from [value for value in values if not (isinstance(value, dict | set) and not value)]


def _used_by(function: types.FunctionType) -> Iterator[object]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in ("torch", "autobatch") or package in sys.stdlib_module_names:
        return
    codes = [function.__code__]
    while codes:
        code = codes.pop()
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        yield from (function.__globals__[name] for name in code.co_names if name in function.__globals__)
