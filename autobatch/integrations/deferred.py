"""Putting off the backward pass of code that runs its own, until the share of the micro-batch's loss is known."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from autobatch.data.structure import tensors_in
from autobatch.step.autograd import on_backward
from autobatch.step.base import current_trial
from autobatch.strategies.errors import NotExact


class DeferredBackward:
    """Takes the loss out of a call of `backward()`, so that the analysis sees all that is done to it before.

    `name` is that of the user's method, for messages.
    """

    def __init__(self, name: str) -> None:
        self._name, self._losses, self._options = name, list[Tensor](), dict[str, Any]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._losses, trial = [], current_trial.get()
        unread = _GradientsUnread(self._losses, self._name) if trial and trial.is_analysis else nullcontext()
        with on_backward(self._put_off), unread:
            yield

    def _put_off(self, arguments: dict[str, Any]) -> bool:
        self._losses += tensors_in(arguments["tensors"])
        if len(self._losses) > 1 or self._losses[0].numel() != 1:
            raise NotExact(f"{self._name} runs more than one backward pass")
        if arguments.get("create_graph"):
            raise NotExact(f"{self._name} keeps the graph of the gradients")
        for gradient in tensors_in(arguments.get("grad_tensors")):
            self._losses[0] = self._losses[0] * gradient
        self._options = {name: arguments.get(name) for name in ("retain_graph", "inputs")}
        return True

    def take_loss(self) -> Tensor:
        if not self._losses:
            raise NotExact(f"{self._name} does not call backward()")
        return self._losses.pop()

    def backward(self, loss: Tensor) -> None:
        """The pass that was put off, from this multiple of its loss."""
        options, self._options = self._options, {}
        loss.backward(**options)


class _GradientsUnread(TorchFunctionMode):
    """Raises if a gradient is read once the backward pass has been put off."""

    def __init__(self, losses: list[Tensor], name: str) -> None:
        self._losses, self._name = losses, name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._losses and getattr(func, "__self__", None) is Tensor.grad:
            raise NotExact(f"{self._name} uses the gradients after its backward pass")
        return func(*args, **(kwargs or {}))
