"""The updates that a step makes itself, which a failure either undoes all together or lets stand."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autobatch.state.attributes import SavedAttributes
from autobatch.state.backup import Backup
from autobatch.state.containers import CONTAINERS

_PLAIN = (Tensor, Number, str, torch.dtype, torch.device, type(None))


class SavedUpdates:
    """Copies of some optimizers with their weights, and a record of the updates that any optimizer makes."""

    def __init__(self, optimizers: Sequence[Optimizer] = (), *, on_device: bool = False) -> None:
        self.copied = [each for each in optimizers if _is_plain(vars(each))]
        self._attributes, self._backup = SavedAttributes(is_deep=True), Backup(on_device=on_device)
        self._attributes.add(map(vars, self.copied))
        self._backup.add(self._attributes.tensors)
        self._groups_before: dict[Optimizer, list[dict[str, Any]]] = {}  # of those that have begun an update
        self._own_entries: list[tuple[dict[str, Any], dict[str, Any]]] = []

    @property
    def standing(self) -> list[Optimizer]:
        """The optimizers whose updates `restore` leaves: all that made one, unless all of them have a copy."""
        return [] if self._groups_before.keys() <= set(self.copied) else list(self._groups_before)

    def begin(self, optimizer: Optimizer) -> None:
        self._groups_before[optimizer] = list(map(dict, optimizer.param_groups))

    def end(self, optimizer: Optimizer) -> None:
        """Some optimizers count their updates in their groups. That stands with the update, unlike a learning rate."""
        for group, before in zip(optimizer.param_groups, self._groups_before.get(optimizer, ()), strict=False):
            self._own_entries.append((group, {key: x for key, x in group.items() if x is not before.get(key)}))

    def restore(self) -> None:
        if self.standing:
            for group, entries in self._own_entries:
                group.update(entries)
        else:
            self._attributes.restore()
            self._backup.restore()

    def close(self) -> None:
        self._attributes = SavedAttributes(is_deep=True)  # it holds the state that an update may have replaced
        self._backup.close()


def _is_plain(value: Any) -> bool:
    """False if it holds other objects, such as a preconditioner or another optimizer, in which state may be hidden."""
    if type(value) in CONTAINERS or type(value) is tuple:
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN) or inspect.isroutine(value)
