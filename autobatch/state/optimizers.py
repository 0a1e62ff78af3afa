"""Reading the parameters and state of optimizers, in any form that users pass them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from autobatch.data.structure import tensors_in
from autobatch.errors import InvalidArgumentError
from autobatch.state.reachable import objects_near


def as_optimizers(optimizer: Any) -> list[Optimizer]:
    if optimizer is None:
        return []
    several = isinstance(optimizer, Iterable) and not isinstance(optimizer, str | Tensor | nn.Module)
    optimizers = list(optimizer) if several else [optimizer]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            given = f"the class {each.__name__}" if isinstance(each, type) else type(each).__name__
            raise InvalidArgumentError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {given}.")
    return optimizers


def optimizers_named_by(function: object) -> list[Optimizer]:
    return [each for each in objects_near([function]) if isinstance(each, Optimizer)]


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return list(tensors_in([list(optimizer.state.values()) for optimizer in optimizers]))


def plain_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside one of Accelerate's. Any other wrapper, such as Lookahead, has an update of its own."""
    is_accelerates = any(base.__module__ == "accelerate.optimizer" for base in type(optimizer).__mro__)
    return vars(optimizer)["optimizer"] if is_accelerates else optimizer


def needs_closure(optimizer: Optimizer) -> bool:
    """As L-BFGS does."""
    closure = inspect.signature(type(plain_optimizer(optimizer)).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """How many tensors of each parameter's size the optimizer keeps. 0 where that is not known."""
    if type(optimizer) in (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax, optim.Adadelta):
        return 2 + bool(group.get("amsgrad"))
    if type(optimizer) in (optim.SGD, optim.RMSprop):
        return (type(optimizer) is optim.RMSprop) + bool(group["momentum"]) + bool(group.get("centered"))
    return 0
