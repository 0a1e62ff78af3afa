"""Telling whether state that has been seen to change goes on changing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import nn

from autobatch.state.arrays import SavedArrays, is_ndarray
from autobatch.state.modules import save_attributes
from autobatch.state.variables import SavedVariables


class Snapshot:
    """What some containers, functions, objects and arrays hold now, and the attributes of some modules."""

    def __init__(
        self, holders: Sequence[object], long_ids: Collection[int] = (), modules: Collection[nn.Module] = ()
    ) -> None:
        self._variables = SavedVariables(holders, with_counters=True, with_flags=True, long_ids=long_ids)
        self._arrays = SavedArrays(filter(is_ndarray, holders))
        self._attributes = save_attributes(modules, with_weights=True)

    def is_outdated(self) -> bool:
        return bool(self._variables.holders_of_results() or self._arrays.changed() or any(self._attributes.changes()))
