"""Naming what the trials have changed, and the search does not put back."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from autobatch.state.held import undecorated
from autobatch.state.objects import is_followed
from autobatch.state.reachable import objects_near
from autobatch.state.saved import SavedState
from autobatch.state.variables import SavedVariables

logger = logging.getLogger("autobatch")


class Leftovers:
    """Remembers the values in what these functions name. Programs count the trials so, and they are not rewound."""

    def __init__(self, functions: Iterable[object]) -> None:
        nearby = objects_near(map(undecorated, functions), is_shallow=True)
        self._variables, self._tensors = SavedVariables(filter(is_followed, nearby)), list[str]()

    def note_tensors(self, state: SavedState) -> None:
        """Call it after the last trial, while the state still has its copies."""
        self._tensors = list(map(state.inventory.name_of, state.written_without_copy()))

    def warn(self) -> None:
        """Call it once all else has been put back."""
        if names := [*self._tensors, *(f"`{name}`" for name in self._variables.changed_values())]:
            logger.warning(
                "The search's trials have changed %s, which it does not put back. If training depends on that, as on "
                "a count of steps or a flag for the first batch, set it back now.",
                ", ".join(dict.fromkeys(names)),
            )
