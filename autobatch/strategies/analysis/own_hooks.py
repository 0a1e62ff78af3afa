"""Forward hooks that a step registers itself, to collect features in a list or an object of that call alone."""

from __future__ import annotations

from collections import defaultdict

from torch.utils.hooks import RemovableHandle

from autobatch.state.reachable import objects_near
from autobatch.state.variables import SavedVariables
from autobatch.strategies.analysis.records import ModuleCall
from autobatch.torch_internals import forward_hooks_by_id


class StepsOwnHooks:
    """Marks the calls during which a hook that is registered from now on, but before that call, changes what it holds.

    If such a call ran in chunks, the hook would record each chunk in turn.
    """

    def __init__(self) -> None:
        self._first_id = RemovableHandle.next_id
        self._next_id_at: dict[int, int] = {}  # by the id of the call
        self._held = defaultdict[int, list[SavedVariables]](list)

    def enter(self, running: list[ModuleCall]) -> None:
        """The last of these calls has just begun."""
        *outer, call = running
        self._next_id_at[id(call)] = RemovableHandle.next_id
        for key, hook in forward_hooks_by_id(call.module).items():
            if key >= self._first_id and (around := [each for each in outer if key < self._next_id_at[id(each)]]):
                held = SavedVariables(objects_near([hook], is_shallow=True))
                for each in around:
                    self._held[id(each)].append(held)

    def leave(self, call: ModuleCall) -> None:
        call.has_recording_hook = any(each.changes() for each in self._held.pop(id(call), ()))
