"""State in plain Python objects and NumPy's arrays: those that modules hold, functions name or a batch contains."""

from __future__ import annotations

import threading
import types
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autobatch.data.structure import is_sequence
from autobatch.memory.storages import bytes_of, is_in_shared_memory, storages_of
from autobatch.state.arrays import SavedArrays, has_own_memory, is_ndarray
from autobatch.state.containers import CONTAINERS, MOST_ITEMS, affordable, container_class, length_of
from autobatch.state.inventory import Inventory, own_attributes_of
from autobatch.state.named import methods_of
from autobatch.state.optimizers import parameters_of, state_of
from autobatch.state.reachable import HOLDERS, OBJECTS_PER_MODULE, is_infrastructure, referents_of
from autobatch.state.variables import SavedVariables
from autobatch.torch_internals import backward_hooks_of, forward_hooks_of, version_of

_DEPTH, _MOST_OBJECTS = 6, 20_000
_MOST_ARRAY_BYTES, _SMALL_BYTES = 64 * 2**20, 4096
COLLECTIONS = (dict, list, tuple, set, deque)
_FUNCTIONS = (types.FunctionType, types.MethodType, partial)
CODE = (*_FUNCTIONS, type)
# These are saved elsewhere, or go their own way whether the step fails or not.
_LEFT_ALONE = (Tensor, nn.Module, Optimizer, LRScheduler, GradScaler, threading.Thread)
# A LightningModule holds its Trainer, whose progress is not the step's to rewind.
_TRAINING_LOOPS = ("lightning", "lightning_fabric", "pytorch_lightning", "accelerate")


@dataclass(slots=True)
class _Node:
    """An object, and where it was found."""

    thing: Any
    belongs_to_model: bool = False  # an object that a module holds, or one of that object's containers
    is_in_batch: bool = False
    is_in_module: bool = False  # a module or one of its plain containers, which `SavedAttributes` saves

    def below(self, thing: Any) -> _Node:
        """The node of something that this object holds."""
        is_data = not isinstance(thing, CODE)
        is_near = isinstance(self.thing, (nn.Module, *COLLECTIONS)) or isinstance(thing, COLLECTIONS)
        is_plain = type(thing) in CONTAINERS or type(thing) is tuple
        return _Node(
            thing,
            belongs_to_model=self.belongs_to_model and is_data and is_near,
            is_in_batch=self.is_in_batch and is_data,
            is_in_module=self.is_in_module and is_plain,
        )


class SavedObjects:
    """Shallow copies of the objects that can be reached from the modules, the `roots` and the `batch`.

    Loggers and connections can be reached too, and must not be rewound. So an object is put back only if a tensor, an
    array or a float has changed in it or below it or, if a module holds it, a counter or a flag. `tensors` lists
    those in the modules' objects and the small attributes of other objects, whose contents the caller backs up.

    Args:
        near: Objects that a `SavedVariables` has. They are only followed.
        kinds: Follow only these, from an earlier `changed_kinds()`. That is much quicker than following everything.
            Among them are the ids of the long containers to copy.
        keeps_updates: Leave out what shares an optimizer's memory, because its update may have to stand.
    """

    def __init__(
        self,
        inventory: Inventory,
        roots: Iterable[object] | None = None,
        batch: object = None,
        *,
        near: Iterable[object] = (),
        kinds: Collection[Hashable] | None = None,
        keeps_updates: bool = False,
    ) -> None:
        self.is_complete, near_ids = kinds is None, set(map(id, near))
        self._nodes, self._references = _reachable(inventory, roots, batch, kinds)
        self._saved = {
            key: SavedVariables([node.thing], with_counters=node.belongs_to_model, with_flags=node.belongs_to_model)
            for key, node in self._nodes.items()
            if not node.is_in_module and (node.belongs_to_model or key not in near_ids)
        }
        self._long = {
            id(each): SavedVariables([each], with_counters=self._nodes[id(each)].belongs_to_model, long_ids=[id(each)])
            for each in _long_containers_among(self._nodes.values(), kinds)
        }
        optimizers = inventory.optimizers if keeps_updates else []
        updated = set(storages_of([*parameters_of(optimizers), *state_of(optimizers)]))
        self._arrays = SavedArrays(_arrays_among(self._nodes.values(), updated))
        tensors = (
            node.thing for node in self._nodes.values() if isinstance(node.thing, Tensor) and node.thing is not batch
        )
        self.tensors = [each for each in tensors if not each.requires_grad and updated.isdisjoint(storages_of([each]))]
        self._versions = [(each, version_of(each)) for each in self.tensors if not each.is_inference()]

    def changes(self) -> list[str]:
        """A name for each object that has changed, other than by getting defaults or letting results go."""
        saved = self._saved | (rewritten := self.rewritten())
        changed = self._changed(rewritten)
        return [name for key, name in changed.items() if not (key in saved and saved[key].has_only_set_defaults())]

    def changed(self) -> list[object]:
        return [self._nodes[key].thing for key in self._changed(self.rewritten())]

    def changed_kinds(self) -> set[Hashable]:
        rewritten = self.rewritten()
        kinds = {_kind_of(self._nodes[key].thing) for key in self._changed_and_above(rewritten)}
        return kinds | {key for key in rewritten if not self._nodes[key].is_in_batch}

    def rewritten(self) -> dict[int, SavedVariables]:
        """The copies of the long containers that have not merely grown, for which their length would do."""
        return {key: saved for key, saved in self._long.items() if not saved.has_only_grown()}

    def restore(self) -> None:
        # A flag in an object above a change, or an index in a container beside it, may describe what has changed.
        changed = self._changed_and_above(rewritten := self.rewritten())
        beside = {held for holder, held in self._references if holder in changed}
        for key, saved in (self._saved | rewritten).items():
            if key in changed or (key in beside and isinstance(self._nodes[key].thing, COLLECTIONS)):
                saved.restore(only_results=False)
        self._arrays.restore()

    def _changed(self, rewritten: dict[int, SavedVariables]) -> dict[int, str]:
        written = [*self._arrays.changed(), *(each for each, version in self._versions if version_of(each) != version)]
        names = {id(each): f"an array or a tensor of shape {tuple(each.shape)}" for each in written}
        for key, saved in (self._saved | rewritten).items():
            for name in [name for name, is_result in saved.changes() if is_result][:1]:
                thing = self._nodes[key].thing
                names[key] = name if isinstance(thing, COLLECTIONS + CODE) else f"{type(thing).__name__}.{name}"
        return names

    def _changed_and_above(self, rewritten: dict[int, SavedVariables]) -> set[int]:
        found, pending, holders = set[int](), list(self._changed(rewritten)), defaultdict(list)
        for holder, held in self._references if pending else ():
            holders[held].append(holder)
        while pending:
            if (key := pending.pop()) not in found:
                found.add(key)
                pending += holders[key]
        return found


def _reachable(
    inventory: Inventory, roots: Iterable[object] | None, batch: object, kinds: Collection[Hashable] | None
) -> tuple[dict[int, _Node], list[tuple[int, int]]]:
    """The objects by their ids, and each reference among them as the ids of the holder and the held.

    With no `roots`, functions are not followed, so that only what the modules hold is found.
    """
    optimizers_own = {
        id(each)
        for optimizer in inventory.optimizers
        for each in (optimizer.state, optimizer.param_groups, *optimizer.param_groups, *optimizer.state.values())
    }
    nodes, references = dict[int, _Node](), list[tuple[int, int]]()
    most = _MOST_OBJECTS + OBJECTS_PER_MODULE * len(inventory.modules)

    def is_new(thing: object) -> bool:
        return not (id(thing) in nodes or id(thing) in optimizers_own) and (kinds is None or _kind_of(thing) in kinds)

    holders = (*inventory.modules, *filter(None, inventory.tables_with_state))
    starts = [_Node(each, belongs_to_model=True, is_in_module=True) for each in holders]
    starts += [_Node(batch, is_in_batch=True), *(_Node(root) for root in roots or () if is_followed(root))]
    starts += map(_Node, () if roots is None else inventory.functions)
    for node in starts:
        if is_new(node.thing):
            nodes[id(node.thing)] = node
    followed = 0
    for _ in range(_DEPTH):
        for node in list(islice(nodes.values(), followed, None)):
            followed += 1
            if not (node.is_in_batch or followed < most):
                continue
            for thing in _things_below(node, follows_functions=roots is not None):
                if is_new(thing):
                    nodes[id(thing)] = node.below(thing)
                if id(thing) in nodes:
                    references.append((id(node.thing), id(thing)))
    return nodes, references


def _things_below(node: _Node, *, follows_functions: bool) -> list[Any]:
    thing, takes_tensors = node.thing, node.belongs_to_model and not node.is_in_module
    if isinstance(thing, nn.Module):
        things = [*own_attributes_of(thing).values(), *forward_hooks_of(thing), *backward_hooks_of(thing)]
        things += methods_of(type(thing), "forward")  # type: ignore[arg-type]
    elif isinstance(thing, type):
        things = [each for each in vars(thing).values() if not callable(each)]
    elif node.is_in_batch and is_sequence(thing):  # all of its samples, however many
        things = [] if thing and isinstance(thing[0], int | float) and type(thing[0]) is type(thing[-1]) else [*thing]
    else:
        things = list(referents_of(thing))
    return [
        each
        for each in (*things, type(thing))
        if (is_followed(each) and (follows_functions or not isinstance(each, _FUNCTIONS)))
        or (takes_tensors and issubclass(type(each), Tensor))
        or (type(each) is Tensor and _is_small_state(each, thing))
    ]


def _is_small_state(tensor: Tensor, holder: object) -> bool:
    """Such as a cache's position. A container's tensors are more likely data, and shared memory is others' too."""
    is_attribute = not isinstance(holder, (nn.Module, *COLLECTIONS, *CODE))
    return is_attribute and bytes_of([tensor]) <= _SMALL_BYTES and not is_in_shared_memory(tensor)


def is_followed(thing: Any) -> bool:
    """Whether the user's state may lie in it or below it."""
    kind: Any = type(thing)
    if kind is types.FunctionType:
        return hasattr(thing, "__wrapped__") or not is_infrastructure(thing.__globals__.get("__name__"))
    if issubclass(kind, type):
        return not is_infrastructure(thing.__module__)
    return _follows_instances_of(kind)


@lru_cache(maxsize=1024)
def _follows_instances_of(kind: type) -> bool:
    if issubclass(kind, (*COLLECTIONS, *_FUNCTIONS, *HOLDERS)):
        return True
    is_from_loop = any(str(base.__module__).partition(".")[0] in _TRAINING_LOOPS for base in kind.__mro__)
    return not (is_from_loop or issubclass(kind, _LEFT_ALONE) or is_infrastructure(kind.__module__))


def _kind_of(thing: Any) -> Hashable:
    """What stays the same when the step is given another batch, or replaces an object by one like it."""
    if is_ndarray(thing):
        return thing.dtype, thing.ndim
    return thing.__code__ if type(thing) is types.FunctionType else thing if isinstance(thing, type) else type(thing)


def _long_containers_among(nodes: Iterable[_Node], kinds: Collection[Hashable] | None) -> list[Any]:
    """All of the batch's. Of the others, those that are known to be rewritten, or else the nearest."""
    long = [node for node in nodes if container_class(node.thing) and length_of(node.thing) > MOST_ITEMS]
    own = [node.thing for node in long if not node.is_in_batch]
    chosen = affordable(own) if kinds is None else (each for each in own if id(each) in kinds)
    return [*(node.thing for node in long if node.is_in_batch), *chosen]


def _arrays_among(nodes: Iterable[_Node], updated: set[UntypedStorage]) -> list[Any]:
    """All of the batch's, and the smallest of the others. A large one is likely to be a dataset."""
    if not (arrays := [node for node in nodes if is_ndarray(node.thing) and node.thing.flags.writeable]):
        return []
    addresses = {storage.data_ptr() for storage in updated}
    own = [node.thing for node in arrays if not node.is_in_batch and has_own_memory(node.thing)]
    own = sorted((each for each in own if each.ctypes.data not in addresses), key=lambda each: each.nbytes)
    totals = accumulate(each.nbytes for each in own)
    small = [each for each, total in zip(own, totals, strict=True) if total <= _MOST_ARRAY_BYTES]
    return [node.thing for node in arrays if node.is_in_batch] + small
