"""Undoing a stage's first set-up, which comes before the search and is made again for the size found."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from autobatch.distributed.model import WrappedModel
from autobatch.state.inventory import Inventory
from autobatch.state.objects import SavedObjects
from autobatch.state.rng import RandomGenerators
from autobatch.state.saved import SavedState
from autobatch.state.variables import SavedVariables


class FirstSetup:
    """What `configure_optimizers` and making the loaders may change, as it was before them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._restorers: list[Callable[[], object]] = []
        self._module: SavedState | None = None

    def save(self) -> None:
        """They may scale a learning rate, cache a number of steps, register a hook or take the next shard."""
        if self._module is not None:
            return
        inventory = Inventory(WrappedModel(self._trainer.strategy.model), [])
        rates = SavedVariables([], schedules=inventory.schedules())
        self._module = SavedState(inventory, variables=rates, objects=SavedObjects(inventory))
        attributes = getattr(self._trainer.datamodule, "__dict__", {})
        things = [attributes, *(each for each in attributes.values() if isinstance(each, list | dict))]
        datamodule = SavedVariables.in_full(things)
        self._restorers += self._module.restore, partial(datamodule.restore, only_results=False)
        self.save_generators([])

    def save_generators(self, things: list[object]) -> None:
        self._restorers.append(RandomGenerators([self._trainer.strategy.root_device], things).save())

    def undo(self) -> None:
        for restore in reversed(self._restorers):  # back to the earliest
            restore()
        self.forget()

    def forget(self) -> None:
        if self._module is not None:
            self._module.close()
        self._module, self._restorers = None, []
