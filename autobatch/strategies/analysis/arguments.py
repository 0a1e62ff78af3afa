"""Noticing that a step stores something in a further argument that is split.

Each micro-batch gets a container of its own, so the caller would never see it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autobatch.data.containers import tensors_inside
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path, leaves, node_at
from autobatch.strategies.analysis.trace import Trace


class SplitArguments:
    """What the further arguments that have rows hold now."""

    def __init__(self, batch: Batch) -> None:
        roots = {path[:2] for path in (batch.layout.axes if batch.layout else ()) if path[0]}
        self._arguments = {root: node_at(batch.inputs, root) for root in roots}
        self._saved = self._entries()

    def _entries(self) -> dict[Path, list[Any]]:
        found = (each for root, argument in self._arguments.items() for each in leaves(argument, root))
        return {path: tensors_inside(leaf) or [leaf] for path, leaf in found}

    def changed_entry(self, trace: Trace) -> Path | None:
        """One that has come, gone or been replaced since."""
        now = self._entries()
        for path in self._saved | now:
            old, new = self._saved.get(path, []), now.get(path, [])
            if len(old) != len(new) or not all(_is_same(*pair, trace) for pair in zip(old, new, strict=True)):
                return path
        return None


def _is_same(old: Any, new: Any, trace: Trace) -> bool:
    """A tensor that is only moved or cast keeps its ref's id."""
    are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
    return old is new or (are_tensors and trace.ref_of(old).id == trace.ref_of(new).id)
