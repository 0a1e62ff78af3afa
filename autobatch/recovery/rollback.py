"""What one attempt at a step changes before its update, saved cheaply enough to do at every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from autobatch.memory.storages import dense_parts
from autobatch.parallel.model import WrappedModel, is_wrapper_module
from autobatch.recovery.gradients import EarlierGradients
from autobatch.recovery.randomness import Generators
from autobatch.recovery.reachable import stateful_objects
from autobatch.recovery.vault import Vault

_METRIC_FIELDS = ("_update_count", "_computed")


class StepState:
    """The modules, trainable tensors, generators and scalers that a step can reach from `roots`."""

    def __init__(self, model: WrappedModel, device: torch.device, roots: Callable[[], Iterable[object]]) -> None:
        self.model, self._device, self._roots = model, device, roots
        self.refresh()

    def refresh(self) -> None:
        things = stateful_objects([self.model.module, *self._roots()])
        self.modules = [thing for thing in things if isinstance(thing, nn.Module)]
        self.scalers = [thing for thing in things if isinstance(thing, torch.amp.GradScaler)]
        self.optimizers = [thing for thing in things if isinstance(thing, torch.optim.Optimizer)]
        self._loose = [thing for thing in things if isinstance(thing, Tensor)]
        # Reading these dictionaries is many times faster than walking the modules.
        self._child_tables = [module._modules for module in self.modules if module._modules]
        self._parameter_tables = [module._parameters for module in self.modules if module._parameters]
        self.buffer_tables: list[Any] = [module._buffers for module in self.modules]
        self.list_slots = [
            (vars(module), name)
            for module in self.modules
            for name, value in vars(module).items()
            if type(value) is list and not name.startswith("_") and not is_wrapper_module(module)
        ]
        # A torchmetrics object keeps its running totals in plain attributes.
        self.metrics = [module for module in self.modules if isinstance(vars(module).get("_defaults"), dict)]
        self._children = [dict(table) if isinstance(table, dict) else table for table in self._child_tables]
        devices = {self._device, *(parameter.device for parameter in self.parameters())}
        self.generators = Generators(devices, things)

    def refresh_if_changed(self) -> None:
        if self._child_tables != self._children:
            self.refresh()

    def parameters(self) -> list[Tensor]:
        """May hold one twice."""
        own = [parameter for table in self._parameter_tables for parameter in table.values() if parameter is not None]
        return [*own, *self._loose]


class Rollback:
    """Buffers, earlier gradients, random generators, scalers, metrics and the lengths of modules' lists."""

    def __init__(
        self, state: StepState, other_leaves: Iterable[Tensor], *, off_device: bool, runs_backward: bool
    ) -> None:
        """Copies are made beside their tensors, unless `off_device`, which is slower and cannot run out of memory."""
        self._state = state
        self._restore_generators = state.generators.save()
        self._scalers = [(scaler, _stages(scaler)) for scaler in state.scalers if scaler.is_enabled()]
        self._buffers = [(table, dict(table.items())) for table in filter(None, state.buffer_tables)]
        for metric in state.metrics:
            table = vars(metric)
            self._buffers.append(
                (table, {name: table[name] for name in (*table["_defaults"], *_METRIC_FIELDS) if name in table})
            )
        self._lists = [(held, len(held)) for table, name in state.list_slots if type(held := table.get(name)) is list]
        self._leaves = [*state.parameters(), *other_leaves]
        self._gradients = EarlierGradients(state.model, self._leaves)
        buffers = [b for _, held in self._buffers for b in held.values() if isinstance(b, Tensor) and not is_lazy(b)]
        gradients = self._gradients.tensors() if runs_backward else []
        self.holds_gradients_on_device = bool(gradients) and not off_device
        self._originals = buffers + gradients
        self._vault: Vault | None = None
        self._copies: list[Tensor] = []
        if off_device:
            self._vault = Vault()
            self._vault.add(self._originals)
        elif self._originals:
            self._copies = _copies_of(self._originals)

    def leaves(self) -> list[Tensor]:
        """Whatever the attempt may have given a gradient."""
        return self._leaves

    def restore(self) -> None:
        """To be called on a model that was just reset. Can be repeated."""
        for table, held in self._buffers:
            for name, buffer in held.items():
                table[name] = buffer
        for held_list, length in self._lists:
            del held_list[length:]
        if self._vault is not None:
            self._vault.restore()
        with torch.inference_mode():  # which may write to any tensor, one made in that mode too
            for original, copy in zip(self._originals, self._copies, strict=False):
                if original.is_sparse:
                    original.copy_(copy)
                    continue
                for part, saved in zip(dense_parts(original), dense_parts(copy), strict=True):
                    _without_repeats(part.data).copy_(_without_repeats(saved))
        self._gradients.put_back()
        for scaler, stages in self._scalers:
            scaler._per_optimizer_states.clear()
            scaler._per_optimizer_states.update({key: dict(stage) for key, stage in stages.items()})
        self._restore_generators()

    def close(self) -> None:
        if self._vault is not None:
            self._vault.close()


def _stages(scaler: Any) -> dict[int, dict[str, Any]]:
    return {key: dict(stage) for key, stage in scaler._per_optimizer_states.items()}


def _copies_of(tensors: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return [tensor.clone() for tensor in tensors]


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor, such as a table of position ids, cannot be written to as it is."""
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]
