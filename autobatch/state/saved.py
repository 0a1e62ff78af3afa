"""The one way to save and restore: lightly around each guarded attempt, and deeply around a search."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterable, MutableMapping
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from autobatch.memory.storages import bytes_of, clear_gradients, is_leaf, storages_of
from autobatch.state.attributes import SavedAttributes
from autobatch.state.backup import Backup
from autobatch.state.copy_on_write import CopyOnWrite
from autobatch.state.gradients import EarlierGradients
from autobatch.state.held import HeldTensors, OptimizerObjects
from autobatch.state.hooks import remove_module_hooks_since, retire_tensor_hooks_since
from autobatch.state.inventory import Inventory
from autobatch.state.objects import SavedObjects
from autobatch.state.optimizers import parameters_of
from autobatch.state.requires_grad import SavedRequiresGrad
from autobatch.state.updates import SavedUpdates
from autobatch.state.variables import SavedVariables
from autobatch.torch_internals import base_of, scaler_stages

# Up to these sizes a copy costs less than finding out whether it is needed: for one tensor, and for a whole search.
SMALL_ELEMENTS, _SMALL_TOTAL_BYTES = 2**14, 2**24


class SavedState:
    """What forward and backward change: gradients, buffers, modules' attributes, scalers and random generators.

    With `is_deep` it also has what an update changes: weights, optimizers and schedulers. Frozen weights and large
    buffers are copied only on a write, unless their ids are in `changing`. Saving changes nothing.

    Args:
        others: Tensors outside the inventory that the step may change, or give a gradient.
        variables: What the step's function holds outside any module.
        objects: What lies deeper than that, or than the modules' own attributes.
        held: With `is_deep`, the tensors that lie in other objects and in variables.
        on_device: Keep the copies beside their tensors, which is faster but may run out of memory.
        updates: For a step that makes its own.
        watches_all_weights: Treat those that an optimizer updates like frozen ones.
        copies_gradients: False if the step runs no backward pass.
        suspects_garbage: An attempt has failed already, so a further failure calls for a full garbage collection.
    """

    def __init__(
        self,
        inventory: Inventory,
        *,
        is_deep: bool = False,
        others: Iterable[Tensor] = (),
        variables: SavedVariables | None = None,
        objects: SavedObjects | None = None,
        held: HeldTensors | None = None,
        changing: Collection[int] = (),
        on_device: bool = False,
        updates: SavedUpdates | None = None,
        watches_all_weights: bool = False,
        copies_gradients: bool = True,
        suspects_garbage: bool = False,
    ) -> None:
        self.inventory, self.model, self.changing = inventory, inventory.model, changing
        self.variables, self.objects = variables or SavedVariables([]), objects
        self.updates, self.held = updates, held
        self._optimizer_objects: list[OptimizerObjects] = []
        self.restore_generators = inventory.generators.save()
        self._are_gradients_freed = False
        self._collections = None if is_deep or suspects_garbage else _collections_of_older_objects()
        self._next_hook_id = RemovableHandle.next_id
        self._parameters = [*inventory.parameters(), *others]
        self._attributes = SavedAttributes(is_deep=is_deep)
        self._requires_grad = SavedRequiresGrad(self._parameters)
        # Weak, because a step may make an optimizer for each batch, whose memory training would not hold on to.
        self._adopted: MutableMapping[Optimizer, SavedAttributes] = WeakKeyDictionary() if is_deep else {}
        copied, watched = self._save_deeply() if is_deep else self._save_lightly(changing, watches_all_weights)
        self.copy_on_write = CopyOnWrite(watched)
        self._gradients = EarlierGradients(self.model, self._parameters)
        gradients = self._gradients.tensors() if copies_gradients else []
        has_copies = gradients or changing or (updates and updates.copied)
        self.has_copies_on_device, self._on_device = on_device and bool(has_copies), on_device
        self._backup, self._gradient_backup = Backup(on_device=on_device), Backup(on_device=on_device)
        if copied or gradients:
            self._backup.add(copied)
            self._gradient_backup.add(gradients)

    def _save_lightly(self, changing: Collection[int], watches_all_weights: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the tensors to copy now, and those to copy on a write."""
        inventory, attributes = self.inventory, self._attributes
        attributes.add_tables(inventory.attribute_tables + inventory.buffer_tables + inventory.submodule_tables)
        attributes.add([table.get(name) for table, name in inventory.slots])
        attributes.add(self.objects.tensors if self.objects else ())
        attributes.add(_values_in(inventory.buffer_tables + inventory.tables_with_state))
        attributes.add([scaler_stages(scaler) for scaler in inventory.scalers if scaler.is_enabled()])
        scalers = inventory.scalers if self.updates is not None else []  # such a step also updates their scale
        for owner in (*inventory.lazy_modules, *scalers, *self._helpers()):
            attributes.add_object(owner)
        self._save_what_is_assigned_to()
        copied = [x for x in attributes.tensors if not (x.requires_grad or is_lazy(x)) and x.numel() <= SMALL_ELEMENTS]
        left_out = set(map(id, copied))
        watched = attributes.tensors + self._parameters
        watched = watched if watches_all_weights else self._not_updated(watched)
        watched = [each for each in watched if id(each) not in left_out and not is_lazy(each)]
        copied += [each for each in watched if id(each) in changing]
        watched = [each for each in watched if id(each) not in changing]
        if self.model.wrappers:  # FSDP's views of its flat parameters are its own to reset
            copied, watched = ([each for each in kind if base_of(each) is None] for kind in (copied, watched))
        return copied, watched

    def _not_updated(self, tensors: list[Tensor]) -> list[Tensor]:
        inventory = self.inventory
        # A weight that no optimizer updates is as good as frozen, although `AveragedModel`'s still require gradients.
        knows_updated = bool(inventory.optimized_ids) and not inventory.has_fsdp
        return [x for x in tensors if (knows_updated or not x.requires_grad) and id(x) not in inventory.optimized_ids]

    def _save_what_is_assigned_to(self) -> None:
        """A step may give a module a new parameter, or a tensor new `.data`, without writing to any memory."""
        inventory, attributes = self.inventory, self._attributes
        tensors = self._parameters + attributes.tensors
        if inventory.has_fsdp:  # it does both to parameters all the time, and resets them itself
            tensors = [each for each in tensors if type(each) is Tensor and base_of(each) is None]
        else:
            attributes.add_tables(inventory.parameter_tables + inventory.tables_on_weights)
        attributes.add_data_of(tensors)

    def _save_deeply(self) -> tuple[list[Tensor], list[Tensor]]:
        inventory, attributes = self.inventory, self._attributes
        for owner in (*inventory.optimizers, *inventory.schedulers, *inventory.scalers, *self._helpers()):
            attributes.add_object(owner)
        attributes.add_tables(list(map(vars, inventory.accelerators)))
        attributes.add(self._save_objects_in([*inventory.optimizers, *inventory.schedulers]))
        updated = set(map(id, attributes.tensors)) - set(map(id, parameters_of(inventory.optimizers)))
        for module in inventory.modules:
            attributes.add_object(module)
            attributes.add_attribute(module, "training")
            attributes.add(module.buffers(recurse=False))
        attributes.add_tables([] if inventory.has_fsdp else inventory.tables_on_weights)
        attributes.add(_values_in(inventory.tables_with_state))
        self._parameters += parameters_of(inventory.optimizers)
        attributes.add(self._parameters + (self.objects.tensors if self.objects else []))
        attributes.add(self.held.tensors if self.held else [])
        frozen = {id(each): each for each in attributes.tensors if not each.requires_grad and id(each) not in updated}
        frozen = {key: each for key, each in frozen.items() if not is_lazy(each) and each.numel() > SMALL_ELEMENTS}
        frozen = frozen if bytes_of(frozen.values()) > _SMALL_TOTAL_BYTES else {}
        return [tensor for tensor in attributes.tensors if id(tensor) not in frozen], list(frozen.values())

    def _save_objects_in(self, optimizers: list[object]) -> list[Tensor]:
        """Returns their tensors, which are still to be backed up."""
        self._optimizer_objects.insert(0, objects := OptimizerObjects(optimizers))
        return objects.tensors

    def _helpers(self) -> list[object]:
        helpers = [each for wrapper in self.model.wrappers for each in wrapper.stateful_helpers()]
        self._attributes.add(helpers)  # a hook's state may be a plain container
        return [each for each in helpers if type(each).__module__ != "builtins"]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [*self.inventory.optimizers, *self._adopted]

    def parameters(self) -> list[Tensor]:
        """Whatever a step may have given a gradient."""
        return self._parameters + parameters_of(self._adopted)

    def tensors(self) -> list[Tensor]:
        return self._attributes.tensors

    def adopt(self, optimizer: Optimizer) -> None:
        """Also save an optimizer that the inventory missed, just before its first update."""
        if not any(optimizer is known for known in self.optimizers):
            attributes = self._adopted[optimizer] = SavedAttributes(is_deep=True)
            attributes.add([vars(optimizer), *self._save_objects_in([optimizer])])
            watched = set(map(id, self.copy_on_write.tensors))
            self._backup.add(tensor for tensor in attributes.tensors if id(tensor) not in watched)

    def begin_update(self, optimizer: Optimizer) -> None:
        """Leave the optimizer's weights to `updates`, because they must not go back unless its state does too."""
        if self.updates is not None:
            self.updates.begin(optimizer)
            self.copy_on_write.release(weights := parameters_of([optimizer]))
            self._backup.discard(weights)
            self._attributes.forget_data(weights)

    def end_update(self, optimizer: Optimizer) -> None:
        if self.updates is not None:
            self.updates.end(optimizer)

    def unforeseen_writes(self) -> list[UntypedStorage]:
        """The storages in `copy_on_write.backup` that a healthy step's state would have had no copy of."""
        watched = set(storages_of(self.copy_on_write.tensors))
        return [
            each for each in self.copy_on_write.backup.storages() if each not in watched and each not in self._backup
        ]

    def written_without_copy(self) -> list[Tensor]:
        """Those of `held` that `restore` does not put back."""
        written = self.held.written() if self.held else []
        backups = self._backup, self.copy_on_write.backup
        return [x for x in written if not all(any(s in backup for backup in backups) for s in storages_of([x]))]

    def changed_results(self) -> list[str]:
        """Names for the tensors, arrays and floats that have changed outside the modules' own attributes."""
        return self.variables.new_results() + (self.objects.changes() if self.objects else [])

    def holders_of_results(self) -> list[object]:
        """The containers, functions, objects and arrays in which those have changed."""
        return [*self.variables.holders_of_results(), *(self.objects.changed() if self.objects else ())]

    def rewritten_ids(self) -> set[int]:
        """Those of the long containers that have changed other than by growing at their end."""
        return set(self.objects.rewritten()) if self.objects else set()

    def generation_to_collect(self) -> int:
        """A full garbage collection is slow, and needless while all that was made since the save is still young."""
        if self._collections != _collections_of_older_objects():
            return 2
        self._collections = _collections_of_older_objects(more=1)  # the caller's own does not count
        return 1

    def can_rescale_gradients(self) -> bool:
        earlier = self._gradients.tensors()
        return not earlier or (
            self._on_device and all(type(t) is Tensor and t.layout == torch.strided for t in earlier)
        )

    def rescale_gradients(self, others: Iterable[Tensor], factor: float) -> None:
        """Multiply what has been added to the gradients since the state was saved."""
        earlier = self._gradients.by_parameter()
        with torch.no_grad():
            for key, leaf in {id(each): each for each in (*self._parameters, *others)}.items():
                if leaf.grad is not None:
                    leaf.grad.mul_(factor)
                    if key in earlier and leaf.numel():
                        leaf.grad.add_(self._gradient_backup.view_of(earlier[key]), alpha=1 - factor)

    def free_gradients(self) -> None:
        """Keep the saved gradients out of memory until `restore(with_gradients=True)`. Training holds only one set."""
        self._gradients.free_memory()
        self._are_gradients_freed = True

    def restore(self, *, with_gradients: bool = False, all_variables: bool = False) -> None:
        """Put everything back, on a model that was just reset. Can be repeated."""
        clear_gradients(self.parameters())
        changed = self.objects.changed() if self.objects else []
        had_hooks = remove_module_hooks_since(self._next_hook_id, self.inventory.modules)
        retire_tensor_hooks_since(self._next_hook_id, filter(is_leaf, self._parameters))
        for attributes in (*self._adopted.values(), self._attributes):  # the older record has the last word
            attributes.restore()
        self._requires_grad.restore()
        for wrapper in self.model.wrappers:
            wrapper.helpers_restored()
        for objects in filter(None, (*self._optimizer_objects, self.held, self.objects)):
            objects.restore()
        only_results = not (all_variables or had_hooks)  # a flag may say that the hooks are there
        self.variables.restore(only_results=only_results, changed=changed)
        self.copy_on_write.backup.restore()
        self._backup.restore()
        if self.updates is not None:
            self.updates.restore()
        if with_gradients or not self._are_gradients_freed:
            self._gradient_backup.restore()
            self._gradients.put_back()
        self.restore_generators()
        torch.clear_autocast_cache()

    def close(self) -> None:
        self._attributes.forget_data()
        for backup in (self._backup, self._gradient_backup, self.copy_on_write.backup):
            backup.close()
        if self.updates is not None:
            self.updates.close()


def _values_in(tables: list[dict[str, Any]]) -> Iterable[object]:
    return chain.from_iterable([table.values() for table in filter(None, tables)])


def _collections_of_older_objects(more: int = 0) -> int:
    """How many collections have moved objects to the oldest generation."""
    _, middle, oldest = gc.get_stats()
    return int(middle["collections"] + oldest["collections"]) + more
