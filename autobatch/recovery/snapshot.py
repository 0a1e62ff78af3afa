"""Everything that trial steps may change, kept so that the search leaves no trace."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.parallel.model import WrappedModel, is_wrapper_module
from autobatch.recovery.bindings import Bindings
from autobatch.recovery.gradients import EarlierGradients
from autobatch.recovery.randomness import RandomState, is_generator
from autobatch.recovery.reachable import stateful_objects
from autobatch.recovery.vault import Vault


class Snapshot:
    """The model and whatever state can be reached from `roots`. Taking it changes nothing."""

    def __init__(self, model: WrappedModel, device: torch.device, roots: Iterable[object]) -> None:
        self._bindings = Bindings()
        self._vault = Vault()
        self._gradient_vault = Vault()
        self._parameters: dict[int, Tensor] = {}
        self.optimizers: list[Optimizer] = []
        things = stateful_objects([model.module, *roots])
        devices = {device, *(parameter.device for parameter in model.parameters())}
        self.random_state = RandomState(devices, filter(is_generator, things))
        for thing in things:
            self._add(thing)
        for wrapper in model.wrappers:
            for helper in wrapper.stateful_helpers():
                if type(helper).__module__ != "builtins":
                    self._bindings.add_object(helper)
        self._gradients = EarlierGradients(model, self.parameters())
        self._vault.add(self._bindings.tensors())
        self._gradient_vault.add(self._gradients.tensors())

    def parameters(self) -> list[Tensor]:
        return list(self._parameters.values())

    def tensors(self) -> list[Tensor]:
        """All that `restore` puts back."""
        return self._bindings.tensors()

    def adopt(self, optimizer: Optimizer) -> None:
        """Take in an optimizer that was out of reach, just before its first update."""
        if not any(optimizer is known for known in self.optimizers):
            self._add(optimizer)
            self._vault.add(self._bindings.tensors())

    def _add(self, thing: object) -> None:
        if isinstance(thing, Tensor):
            self._parameters[id(thing)] = thing
            self._bindings.add(thing)
        elif isinstance(thing, nn.Module):
            self._bindings.add_attribute(thing, "training")
            if not is_wrapper_module(thing):  # a reset replaces those attributes, and must not be undone
                self._bindings.add_object(thing)
            self._bindings.add(tuple(thing.buffers(recurse=False)))
            for parameter in thing.parameters(recurse=False):
                self._add(parameter)
        elif isinstance(thing, Optimizer):
            self.optimizers.append(thing)
            self._bindings.add_object(thing)
            for group in thing.param_groups:
                for parameter in group["params"]:
                    self._add(parameter)
        elif not is_generator(thing):
            self._bindings.add_object(thing)

    def free_gradients(self) -> None:
        """Give up the memory of the user's gradients until the end. Real training would not hold two sets."""
        self._gradients.free_memory()

    def restore(self) -> None:
        """Put back all but the gradients, on a model that was just reset. Can be repeated."""
        for parameter in self._parameters.values():
            parameter.grad = None
        self._bindings.restore()
        self._vault.restore()
        self.random_state.restore()
        torch.clear_autocast_cache()

    def restore_gradients(self) -> None:
        self._gradient_vault.restore()
        self._gradients.put_back()

    def close(self) -> None:
        self._vault.close()
        self._gradient_vault.close()
