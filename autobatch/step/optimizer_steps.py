"""Which of its optimizers a step is seen to update with, in a search's trials."""

from __future__ import annotations

from functools import cached_property
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from autobatch.state.optimizers import needs_closure, optimizers_named_by, parameters_of, plain_optimizer
from autobatch.torch_internals import dynamo


class OptimizerSteps:
    """Notes the optimizers that step while it is `watching`."""

    def __init__(self, function: object) -> None:
        self._function = function
        self._ever, self.recent = WeakSet[Optimizer](), WeakSet[Optimizer]()

    def watching(self) -> RemovableHandle:
        """For the whole search, since compiled code would compile again for each new hook."""

        def note(optimizer: Optimizer, *_: object) -> None:
            self._ever.add(optimizer)
            self.recent.add(optimizer)

        return register_optimizer_step_pre_hook(torch.compiler.disable(note) if dynamo() else note)

    @cached_property
    def named(self) -> list[Optimizer]:
        """Those that the function refers to."""
        return list(dict.fromkeys(map(plain_optimizer, optimizers_named_by(self._function))))

    def waiting(self) -> list[Optimizer]:
        """The named ones that have gradients, if none has stepped recently."""
        if any(each in self.recent for each in self.named):
            return []
        with_gradients = (x for x in self.named if any(each.grad is not None for each in parameters_of([x])))
        return [each for each in with_gradients if not needs_closure(each)]

    def has_unused(self, given: list[Optimizer]) -> bool:
        """Whether any has no state and never stepped. That goes by its weights, as a wrapper's step calls no hook."""
        updated = set(map(id, parameters_of(self._ever)))
        return any(not x.state and updated.isdisjoint(map(id, parameters_of([x]))) for x in (*given, *self.named))
