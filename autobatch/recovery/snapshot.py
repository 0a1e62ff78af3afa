"""Everything that trial steps may change, kept so that the search leaves no trace."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.parallel.model import WrappedModel, is_wrapper_module
from autobatch.recovery.bindings import Bindings
from autobatch.recovery.gradients import EarlierGradients
from autobatch.recovery.optimizers import parameters_of
from autobatch.recovery.randomness import Generators, is_generator
from autobatch.recovery.reachable import stateful_objects
from autobatch.recovery.vault import Vault


class Snapshot:
    """The model and whatever state can be reached from `roots`. Taking it changes nothing."""

    def __init__(self, model: WrappedModel, device: torch.device, roots: Iterable[object]) -> None:
        self._bindings = Bindings()
        self._vault = Vault()
        self._gradient_vault = Vault()
        self._parameters: dict[int, Tensor] = {}
        self._optimizers: list[Optimizer] = []
        # Weak, because a step may make an optimizer for each batch, whose memory training would not hold on to.
        self._adopted: WeakKeyDictionary[Optimizer, Bindings] = WeakKeyDictionary()
        things = stateful_objects([model.module, *roots])
        devices = {device, *(parameter.device for parameter in model.parameters())}
        self._restore_generators = Generators(devices, things).save()
        for thing in things:
            self._add(thing)
        for wrapper in model.wrappers:
            for helper in wrapper.stateful_helpers():
                if type(helper).__module__ != "builtins":
                    self._bindings.add_object(helper)
        self._gradients = EarlierGradients(model, self.parameters())
        self._vault.add(self._bindings.tensors())
        self._gradient_vault.add(self._gradients.tensors())

    @property
    def optimizers(self) -> list[Optimizer]:
        return [*self._optimizers, *self._adopted]

    def parameters(self) -> list[Tensor]:
        strays = (parameter for parameter in parameters_of(self._adopted) if id(parameter) not in self._parameters)
        return [*self._parameters.values(), *strays]

    def tensors(self) -> list[Tensor]:
        """All that `restore` puts back."""
        return self._bindings.tensors()

    def adopt(self, optimizer: Optimizer) -> None:
        """Take in an optimizer that was out of reach, just before its first update."""
        if not any(optimizer is known for known in self.optimizers):
            bindings = self._adopted[optimizer] = Bindings()
            bindings.add(vars(optimizer))
            self._vault.add(bindings.tensors())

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
            self._optimizers.append(thing)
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
        for parameter in self.parameters():
            parameter.grad = None
        for bindings in (*self._adopted.values(), self._bindings):  # the older record has the last word
            bindings.restore()
        self._vault.restore()
        self._restore_generators()
        torch.clear_autocast_cache()

    def restore_gradients(self) -> None:
        self._gradient_vault.restore()
        self._gradients.put_back()

    def close(self) -> None:
        self._vault.close()
        self._gradient_vault.close()
