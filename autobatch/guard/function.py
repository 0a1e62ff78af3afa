"""The object that a decorator returns."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
import operator
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.data.layouts import likeliest_rows
from autobatch.data.micro_batches import Split
from autobatch.errors import InvalidArgumentError
from autobatch.guard.loop import Guard
from autobatch.guard.policy import MicroBatchPolicy, Stats
from autobatch.guard.turns import Turn
from autobatch.settings import GuardSettings
from autobatch.step.base import Step
from autobatch.strategies.plan import Strategy

logger = logging.getLogger("autobatch")
Result = TypeVar("Result")


@dataclass
class Recipe:
    """A decorator's arguments. `subjects` are the model and the like, or the names of attributes that hold them."""

    make_step: Callable[..., Step]  # from the function and the subjects
    subjects: list[Any]
    settings: GuardSettings
    split: Split | None


class GuardedStep(Generic[Result]):
    """A decorated function, called as the function was. With DDP or FSDP, every rank must make the same calls."""

    def __init__(self, function: Callable[..., Result], recipe: Recipe, owner: object = None) -> None:
        if not callable(function):
            raise InvalidArgumentError(f"Only a function can be decorated, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._recipe, self._owner = function, recipe, owner
        self._name: str | None = None
        self._takes_self = inspect.isfunction(function) and getattr(_first_parameter(function), "name", None) == "self"
        self._policy = MicroBatchPolicy()
        self._guard: Guard | None = None
        self._subjects: list[Any] = []

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, _: type | None = None) -> GuardedStep[Result]:
        """On a method, each instance gets a step of its own."""
        if instance is None or not (self._name or self._takes_self):
            return self
        if not hasattr(instance, "__dict__"):
            raise InvalidArgumentError(
                f"A decorated method keeps its state on the instance, but {type(instance).__name__} has only slots. "
                "Add '__dict__' to them, or decorate a function."
            )
        steps = vars(instance).get("_autobatch_steps")
        if not steps or next(iter(steps.values()))._owner is not instance:  # a shallow copy has the original's
            steps = vars(instance)["_autobatch_steps"] = _BoundSteps()
        if self not in steps:
            steps[self] = GuardedStep(self._function.__get__(instance), self._recipe, instance)
            steps[self]._name = self._name or self._function.__name__
        bound: GuardedStep[Result] = steps[self]
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        if torch.compiler.is_dynamo_compiling():  # a recovery cannot run inside compiled code
            outside: Result = torch.compiler.disable(self._call_outside_compiled_code)(*args, **kwargs)
            return outside
        # Another decorator's wrapper passes the instance itself, and so does `Base.step(self, batch)`.
        if self._takes_self and args and (args[1:] or kwargs) and hasattr(args[0], "__dict__"):
            return self.__get__(args[0])(*args[1:], **kwargs)
        batch, keyword = (args[0], None) if args else self._pop_batch(kwargs)
        subjects = self._recipe.subjects
        if str in map(type, subjects):
            subjects = [self._look_up(each) if isinstance(each, str) else each for each in subjects]
        # Made at the first call, by which time the model is on its device, and again when a name is bound anew.
        if self._guard is None or not _are_same(subjects, self._subjects):
            step = self._recipe.make_step(self._function, *subjects)
            step.owner = self._owner
            self._guard, self._subjects = Guard(step, self._recipe.settings, self._recipe.split, self._policy), subjects
        guard = self._guard
        with Turn(guard.step, self):
            result: Result = guard.run(batch, args[1:], kwargs, keyword)
        return result

    def _call_outside_compiled_code(self, *args: Any, **kwargs: Any) -> Result:
        if not self._policy.stats.steps:
            logger.warning(
                "torch.compile does not reach into a decorated step. Compile the model, or the function under the "
                "decorator."
            )
        return self(*args, **kwargs)

    def _pop_batch(self, kwargs: dict[str, Any]) -> tuple[Any, str | None]:
        """The first parameter's value or, as in `generate(**inputs)`, the first that has rows, with its keyword."""
        first = _first_parameter(self._function)
        if first and first.name in kwargs:
            return kwargs.pop(first.name), first.name if first.kind >= first.KEYWORD_ONLY else None
        if keyword := next((key for key, value in kwargs.items() if likeliest_rows(value)), None):
            return kwargs.pop(keyword), keyword
        raise InvalidArgumentError("A decorated step takes the batch as its first argument, but got none.")

    def _look_up(self, name: str) -> Any:
        if self._owner is None:
            raise InvalidArgumentError(f"{name!r} names an attribute, which works only on a method. Pass the object.")
        try:
            found = self._owner if name == "self" else operator.attrgetter(name)(self._owner)
        except AttributeError as missing:
            raise InvalidArgumentError(f"The decorator names {name!r}, but {missing}.") from None
        return list(found) if isinstance(found, list | tuple) else found

    def __reduce__(self) -> Any:
        """As the function would be pickled: a method with its instance, a module's function by name, others whole."""
        if self._owner is not None:
            return getattr, (self._owner, self._name)
        name, module = getattr(self, "__qualname__", ""), self.__module__
        if getattr(sys.modules.get(module), name, None) is not self:
            return GuardedStep, (self._function, self._recipe), {"_policy": self._policy, "_name": self._name}
        if module != "__main__":
            return name
        # pickle finds a function of the main script by name, and cloudpickle sends it whole. Each does so with this.
        function, recipe = self._function, self._recipe
        rebuild = vars(self).setdefault("_rebuild", lambda: GuardedStep(function, recipe))
        rebuild.__module__, rebuild.__qualname__ = module, f"{name}._rebuild"
        return rebuild, (), {"_policy": self._policy}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A step for the copied model, unless the function can only refer to the original, as a global."""
        if self._owner is not None:
            return getattr(copy.deepcopy(self._owner, memo), self._name or "")
        function = self._function
        if type(function) is types.FunctionType and not any(
            _is_copied(x) or id(x) in memo for x in _captured(function)
        ):
            return self
        duplicate = memo[id(self)] = object.__new__(GuardedStep)
        recipe = copy.deepcopy(self._recipe, memo)
        GuardedStep.__init__(duplicate, _copy_function(function, memo), recipe)
        duplicate._policy = copy.deepcopy(self._policy)
        return duplicate

    @property
    def micro_batch_size(self) -> int | None:
        """The most rows that the last call ran at once. None before that, and for whole batches under `split=`."""
        return self._policy.micro_batch_size

    @property
    def strategy(self) -> Strategy:
        """How the last batch ran: "whole", "accumulate", "chunk", "checkpoint", "offload" or "inexact"."""
        return self._policy.strategy

    @property
    def stats(self) -> Stats:
        """The counts `steps`, `split_steps`, `recoveries`, `skipped` and `inexact_steps`."""
        return copy.copy(self._policy.stats)

    def state_dict(self) -> dict[str, Any]:
        """What the step has learnt about memory, as plain numbers for a checkpoint."""
        return self._policy.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._policy.load_state_dict(state_dict)


class _BoundSteps(dict[object, Any]):
    """An instance's own steps. A copy of the instance starts with none, and makes them when it needs them."""

    def __reduce__(self) -> Any:
        return type(None), ()


def _first_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    try:
        return next(iter(inspect.signature(function).parameters.values()), None)
    except (ValueError, TypeError):  # it is written in C, or is TorchScript
        return None


def _are_same(now: list[Any], before: list[Any]) -> bool:
    if now is before or len(now) != len(before):
        return now is before
    return all(a is b or (type(a) is type(b) is list and _are_same(a, b)) for a, b in zip(now, before, strict=True))


def _is_copied(value: object) -> bool:
    return isinstance(value, nn.Module | Optimizer | Tensor)


def _captured(function: types.FunctionType) -> list[Any]:
    return [*(cell.cell_contents for cell in function.__closure__ or ()), *(function.__defaults__ or ())]


def _copy_function(function: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` shares a closure, which would go on training the original. This one refers to the copies."""
    if not isinstance(function, types.FunctionType):
        return copy.deepcopy(function, memo)
    values = [
        copy.deepcopy(each, memo) if _is_copied(each) else memo.get(id(each), each) for each in _captured(function)
    ]
    count = len(function.__closure__ or ())
    cells = tuple(map(types.CellType, values[:count]))
    duplicate = types.FunctionType(function.__code__, function.__globals__, None, tuple(values[count:]), cells)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(duplicate, function)
