"""What a run of the analysis changes in modules' attributes, and what its backward pass changes anywhere."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from autobatch.data.joining import are_equal
from autobatch.data.structure import children, is_array, leaves
from autobatch.state.attributes import SavedAttributes
from autobatch.state.copy_on_write import CopyOnWrite
from autobatch.state.inventory import Inventory, is_metric
from autobatch.state.modules import save_attributes
from autobatch.state.reachable import objects_near
from autobatch.state.saved import SavedState
from autobatch.strategies.analysis.trace import Trace
from autobatch.torch_internals import backward_hooks_of, base_of, is_fake

Changes = dict[nn.Module, list[tuple[str, bool]]]  # the names of attributes, and whether each holds rows


class WatchedAttributes:
    """Every module's attributes, as they are now."""

    def __init__(self, inventory: Inventory) -> None:
        self._saved = {each: save_attributes([each], with_weights=not inventory.has_fsdp) for each in inventory.modules}

    def changes(self, trace: Trace) -> Changes:
        return {each: found for each, saved in self._saved.items() if (found := list(_changes(each, saved, trace)))}


def watched_backward(loss: Tensor, state: SavedState, trace: Trace) -> list[str]:
    """Run the backward pass. Returns names for what it changes, as a hook does that records statistics."""
    inventory, attributes, results = state.inventory, WatchedAttributes(state.inventory), state.changed_results()
    hooks = [hook for module in inventory.modules for hook in backward_hooks_of(module)]
    things = (*state.tensors(), *state.parameters(), *objects_near(hooks, is_shallow=True))
    tensors = [each for each in things if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
    if state.model.wrappers:  # FSDP's views of its weights are its own to write to
        tensors = [each for each in tensors if base_of(each) is None]
    writes = CopyOnWrite(tensors, state.copy_on_write.backup)
    with writes.watch():
        loss.backward()
    return [
        *map(inventory.name_of, writes.copied()),
        *(name for found in attributes.changes(trace).values() for name, _ in found),
        *(name for name in state.changed_results() if name not in results),
    ]


def _changes(module: nn.Module, saved: SavedAttributes, trace: Trace) -> Iterator[tuple[str, bool]]:
    """The attributes that now hold something else. A weight worked out anew, or an equal table, is no change."""
    if is_metric(type(module)):  # type: ignore[arg-type]
        return
    for name, old, new in saved.changes():
        tensors = [leaf for _, leaf in leaves(new) if isinstance(leaf, Tensor)]
        holds_rows = any(map(trace.depends_on_batch, tensors))
        if holds_rows or not _is_equivalent(old, new):
            yield (
                f"{type(module).__name__}.{name}"
                if isinstance(name, str)
                else f"a container of {type(module).__name__}",
                holds_rows,
            )


def _is_equivalent(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if is_fake(old) or is_fake(new) or (old.is_meta and new.is_meta):  # there are no values to compare
            return True
        is_derived = new.requires_grad and not isinstance(new, nn.Parameter)
        is_weight = is_derived or (base_of(new) is not None and not new.untyped_storage().nbytes())
        return is_weight or (old.shape == new.shape and old.device == new.device and old.equal(new))
    if isinstance(new, nn.Module):  # as when a forward pass makes its loss function anew
        return type(old) is type(new)
    if (entries := children(new)) is not None and (others := children(old)) is not None:
        return entries.keys() == others.keys() and all(_is_equivalent(others[key], entries[key]) for key in entries)
    return old is new or (type(old) is type(new) and not is_array(new) and are_equal(old, new))
