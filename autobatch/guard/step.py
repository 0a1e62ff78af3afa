"""A decorated step."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from autobatch.errors import InvalidArgumentError
from autobatch.guard.loop import MicroBatchLoop
from autobatch.guard.pacing import Pacer, Stats
from autobatch.guard.work import Call

Result = TypeVar("Result")
# Given the object that a method is bound to, and a way to list what the step refers to, make its loop.
LoopFactory = Callable[[object, Callable[[], list[object]], Pacer], MicroBatchLoop]


class GuardedStep(Generic[Result]):
    """Call it as you would the function. With a DDP or FSDP model, every rank must make the same calls."""

    def __init__(self, function: Callable[..., Result], make_loop: LoopFactory, owner: object = None) -> None:
        if not callable(function):
            raise InvalidArgumentError(f"Only a function can be decorated, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._make_loop, self._owner = function, make_loop, owner
        self._name: str | None = None
        self._pacer = Pacer()
        self._loop: MicroBatchLoop | None = None
        self._first_arguments: object = None

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, _: type | None = None) -> GuardedStep[Result]:
        """On a method, each instance gets a step of its own."""
        if instance is None or self._name is None:
            return self
        # Under a name of its own, so that an override can still call this through super().
        key = f"_autobatch_{getattr(self._function, '__qualname__', self._name)}"
        bound: GuardedStep[Result] | None = vars(instance).get(key)
        if bound is None or bound._owner is not instance:
            bound = vars(instance)[key] = GuardedStep(self._function.__get__(instance), self._make_loop, instance)
        return bound

    def __reduce__(self) -> Any:
        """A copy of the instance makes its own step when it first needs one."""
        return (type(None), ()) if self._owner is not None else self.__qualname__  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        batch, args = (args[0], args[1:]) if args else (self._batch_among(kwargs), ())
        result: Result = self._ready((args, kwargs)).run(Call(self._function, args, kwargs), batch)
        return result

    def _batch_among(self, kwargs: dict[str, Any]) -> Any:
        name = next(iter(inspect.signature(self._function).parameters), None)
        if name not in kwargs:
            raise InvalidArgumentError("A decorated step takes the batch as its first argument, but got none.")
        return kwargs.pop(name)

    def _ready(self, arguments: object = None) -> MicroBatchLoop:
        """Made at the first call, by which time the model is on its device."""
        if self._loop is None:
            self._first_arguments = arguments
            try:
                self._loop = self._make_loop(self._owner, self._roots, self._pacer)
            finally:
                self._first_arguments = None
        return self._loop

    def _roots(self) -> list[object]:
        return [self._function, self._first_arguments]

    def _run_unsplit(self, batch: Any) -> bool:
        """For the search: one step as the guard would run it, with no recovery. Says if the update is still to do."""
        return self._ready().run_unsplit(Call(self._function), batch)

    @property
    def micro_batch_size(self) -> int | None:
        """The most rows that the last call ran at once. None before that, and for whole batches under `split=`."""
        return self._pacer.micro_batch_size

    @property
    def stats(self) -> Stats:
        """The counts `steps`, `split_steps`, `recoveries` and `skipped`."""
        return copy.copy(self._pacer.stats)

    def state_dict(self) -> dict[str, Any]:
        """What the step has learnt about memory, as plain numbers for a checkpoint."""
        return self._pacer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._pacer.load_state_dict(state_dict)
