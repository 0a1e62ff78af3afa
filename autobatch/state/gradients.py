"""Saving the gradients that were there before a step, as under gradient accumulation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autobatch.distributed.model import WrappedModel
from autobatch.distributed.wrapper import Slot
from autobatch.memory.storages import free_unshared


class EarlierGradients:
    """Which tensor sits in each place that holds a gradient. The caller backs up their contents."""

    def __init__(self, model: WrappedModel, parameters: Iterable[Tensor]) -> None:
        self._model = model
        self._values: list[tuple[Any, str, Any]] = []
        self._data: list[tuple[Tensor, Tensor]] = []
        slots: list[Slot] = model.gradient_slots() if model.wrappers else []
        slots += [(parameter, "grad") for parameter in parameters if parameter.grad is not None]
        if slots:
            self._remember(slots)

    def _remember(self, slots: list[Slot]) -> None:
        self._values = [
            (owner, name, list(value) if isinstance(value, list) else value)
            for owner, name in slots
            if (value := getattr(owner, name, None)) is not None
        ]
        # FSDP1 points a gradient at other memory as backward goes on, so its data is kept apart from it.
        tensors = {id(value): value for _, _, value in self._values if isinstance(value, Tensor)}
        self._data = [(tensor, tensor.data) for tensor in tensors.values()]

    def tensors(self) -> list[Tensor]:
        return [data for _, data in self._data]

    def by_parameter(self) -> dict[int, Tensor]:
        data = {id(tensor): data for tensor, data in self._data}
        return {id(owner): data[id(value)] for owner, name, value in self._values if name == "grad"}

    def free_memory(self) -> None:
        """Free the gradients that nothing else shares. The caller refills `tensors()` before `put_back`."""
        for tensor, data in self._data:
            if type(tensor) is Tensor and tensor.layout == torch.strided:
                tensor.data = data.new_empty(0)  # so that whoever holds it cannot read freed memory
        free_unshared(self.tensors())

    def put_back(self) -> None:
        """To be called on a model that was just reset."""
        for tensor, data in self._data:
            if type(tensor) is Tensor:
                tensor.data = data
        for owner, name, value in self._values:
            if name == "grad":
                _set_gradient(owner, value)
            else:
                setattr(owner, name, list(value) if isinstance(value, list) else value)
        for wrapper in self._model.wrappers:
            wrapper.gradients_restored()


def _set_gradient(parameter: Any, gradient: Tensor) -> None:
    if (gradient.shape, gradient.dtype, gradient.device) == (parameter.shape, parameter.dtype, parameter.device):
        parameter.grad = gradient
        return
    # Under no_sync, FSDP1 keeps a whole gradient on a sharded parameter. The setter allows that only in two moves.
    data = gradient.data
    gradient.data = parameter.data
    parameter.grad = gradient
    gradient.data = data
