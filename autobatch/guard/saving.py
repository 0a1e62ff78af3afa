"""Deciding what to save before each attempt, so that a healthy step pays only for what it changes."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import leaves, tensors_in
from autobatch.errors import UnsupportedError
from autobatch.memory.storages import is_leaf
from autobatch.recovery.oom import is_oom
from autobatch.state.copy_on_write import CopyOnWrite
from autobatch.state.inventory import Inventory, listed_among
from autobatch.state.objects import SavedObjects
from autobatch.state.reachable import objects_near, vars_of
from autobatch.state.rng import is_generator
from autobatch.state.saved import SavedState
from autobatch.state.updates import SavedUpdates
from autobatch.state.variables import SavedVariables
from autobatch.step.autograd import leaves_behind
from autobatch.step.base import Step, current_trial

logger = logging.getLogger("autobatch")


class StateSaver:
    """Saves a step's state, and learns which frozen weights, large buffers and plain objects the step changes."""

    def __init__(self, step: Step, *, is_exact: bool) -> None:
        self._step, self._is_exact = step, is_exact
        self.missed_optimizers: set[Optimizer] = set()  # those whose update a failed attempt has left standing
        self._inventory: Inventory | None = None
        self._listed_ids: list[int] = []
        self._watched_ids: set[int] = set()
        self._changing_ids: set[int] = set()
        self._changing_arguments: set[int | str] = set()  # by position or name, since each call brings new tensors
        self._changing_kinds: set[Hashable] = set()
        self._unsaved: CopyOnWrite | None = None  # the tensors of modules that were found only after a failure
        self._attempts, self._had_all_objects = 0, True
        self._is_new = self.on_device = True
        self._nearby: list[object] = []  # as `inventory` has just found them, for the save that follows
        self.modules_key: list[int] = []  # changes when the step comes to run other modules

    def inventory(self, batch: Batch | None = None) -> Inventory:
        """Made anew when the step refers to other modules than before, or is given others with this batch."""
        if batch is None and self._inventory is not None:
            return self._inventory
        self._nearby = objects_near(roots := self._roots(batch), is_shallow=True)
        generators = _generators_in(batch) if batch and batch.objects else []
        listed_ids = list(map(id, listed_among(self._nearby) + generators))
        if self._inventory is None or listed_ids != self._listed_ids or self._inventory.is_outdated():
            self._inventory = Inventory(self._step.model, roots + generators)
            self._listed_ids, self._is_new = listed_ids, True
            self.modules_key = list(map(id, self._inventory.modules))
        return self._inventory

    def look_again(self, batch: Batch) -> None:
        """After a failure. Each step looks only near the function, and misses a module that was added further away."""
        things = objects_near([self._step.model.module, *self._roots(batch), *self.inventory().functions])
        known = set(map(id, self.inventory().listed))
        if new := [thing for thing in listed_among(things) if id(thing) not in known]:
            self._inventory = None
            self.inventory(batch)
            tensors = (x for each in new if isinstance(each, nn.Module) for x in (*each.parameters(), *each.buffers()))
            self._unsaved = CopyOnWrite([each for each in tensors if not is_lazy(each)])

    def _roots(self, batch: Batch | None) -> list[object]:
        step = self._step
        return [
            *step.roots(),
            *step.found_modules,
            *(batch.args if batch else ()),
            *(batch.kwargs.values() if batch else ()),
        ]

    def save(
        self,
        batch: Batch,
        *,
        on_device: bool = True,
        is_retry: bool = False,
        is_memory_tight: bool = False,
        is_in_parts: bool = False,
    ) -> SavedState:
        """If the batch `is_in_parts`, each would repeat a change to an object, so all objects are saved to see one."""

        def save(on_device: bool) -> SavedState:
            return SavedState(
                self.inventory(),
                others=others,
                variables=SavedVariables(nearby, step.owner, with_counters=has_peers, schedules=schedules),
                objects=objects,
                changing=changing,
                on_device=on_device,
                updates=None if step.is_atomic else self._save_updates(on_device, is_memory_tight),
                watches_all_weights=step.may_change_weights,
                copies_gradients=step.is_training or not on_device,
                suspects_garbage=is_retry,
            )

        step, nearby, self._nearby = self._step, self._nearby or objects_near(self._roots(batch), is_shallow=True), []
        # A counter may decide whether a collective is issued, so it must stay the same on all ranks.
        has_peers = step.coordinator.world_size > 1
        objects = self._save_objects(batch, nearby, is_complete=is_retry or is_in_parts or not on_device)
        schedules, others = self.inventory().schedules(), self._leaves_behind_inputs(batch)
        others += [thing for thing in nearby if isinstance(thing, Tensor) and is_leaf(thing)]
        arguments = _further_arguments(batch) if self._changing_arguments else {}
        given = [id(each) for key in self._changing_arguments for each in tensors_in(arguments.get(key))]
        changing = self._changing_ids.union(given) if given else self._changing_ids
        try:
            return save(on_device and self.on_device)
        except RuntimeError as error:
            if not (on_device and self.on_device and is_oom(error)):
                raise
        return save(False)

    def _save_updates(self, on_device: bool, is_memory_tight: bool) -> SavedUpdates:
        """A copy is as large as the weights and the optimizer's state, so it is made only where it is needed."""
        step = self._step
        if self._is_exact and self._is_new and current_trial.get() is None:  # any may turn out to be
            return SavedUpdates(step.optimizers)
        needed = self.missed_optimizers if is_memory_tight or self._is_exact else set()
        needed = needed | step.early_optimizers if self._is_exact else needed
        return SavedUpdates([each for each in step.optimizers if each in needed], on_device=on_device)

    def _save_objects(self, batch: Batch, nearby: list[object], *, is_complete: bool) -> SavedObjects | None:
        """Finding them all is slow, so healthy steps do it only in the first call, the second, the fourth and so on."""
        is_due = self._is_new or (self._attempts + 1).bit_count() == 1
        kinds = None if is_complete or (is_due and current_trial.get() is None) else self._changing_kinds
        if kinds is not None and not kinds:
            return None
        roots, keeps_updates = self._roots(batch), not self._step.is_atomic
        return SavedObjects(self.inventory(), roots, batch.data, near=nearby, kinds=kinds, keeps_updates=keeps_updates)

    def _leaves_behind_inputs(self, batch: Batch) -> list[Tensor]:
        if not (inputs := self._step.inputs_with_gradients(batch)):
            return []
        upstream = leaves_behind([tensor for tensor in inputs if tensor.grad_fn is not None])
        if self._step.model.process_groups() and any(isinstance(leaf, nn.Parameter) for leaf in upstream):
            raise UnsupportedError(
                "An input carries a graph through a module that ran before the step. With several ranks, that "
                "module's backward pass cannot be redone. Run its forward pass inside the decorated function."
            )
        return [*upstream, *(tensor for tensor in inputs if tensor.grad_fn is None)]

    def watching(self, state: SavedState, batch: Batch, *, is_retry: bool) -> AbstractContextManager[None]:
        """Note writes to what has no copy: operator by operator in a first call or a retry, and else afterwards."""
        had_all_objects, self._had_all_objects = (
            self._had_all_objects,
            bool(state.objects and state.objects.is_complete),
        )
        self._attempts += 1
        is_needed = state.copy_on_write.tensors or state.objects or self._is_new
        return self._watching(state, batch, is_retry, had_all_objects) if is_needed else nullcontext()

    @contextmanager
    def _watching(self, state: SavedState, batch: Batch, is_retry: bool, had_all_objects: bool) -> Iterator[None]:
        uncopied = state.copy_on_write
        is_unknown = self._is_new and not self._watched_ids.issuperset(map(id, uncopied.tensors))
        try:
            with uncopied.watch() if is_unknown or is_retry else nullcontext():
                yield
        except Exception:
            self._warn(state, uncopied.lost())
            raise
        finally:
            changed = set(map(id, uncopied.lost() + uncopied.copied() + uncopied.released_after_writes))
            self._changing_ids |= changed
            for key, value in _further_arguments(batch).items() if changed else ():
                if not changed.isdisjoint(map(id, tensors_in(value))):
                    self._changing_arguments.add(key)
            if state.objects is not None and state.objects.is_complete:
                self._learn_kinds(state.objects, has_missed_some=is_retry and not had_all_objects)
        if (unsaved := self._unsaved) is not None:
            self._unsaved = None
            self._warn(state, unsaved.lost() + [each for each in unsaved.tensors if each.grad is not None])
        if is_unknown:
            self._watched_ids.update(map(id, uncopied.tensors))
        elif is_retry:  # the failed attempt was not watched, and may have made these writes through `.data` too
            self._warn(state, uncopied.copied())
        self._is_new = False

    def _learn_kinds(self, objects: SavedObjects, *, has_missed_some: bool) -> None:
        kinds = objects.changed_kinds()
        if has_missed_some and not kinds <= self._changing_kinds and (names := objects.changes()):
            _warn_of_missing_copy(names[-1])
        self._changing_kinds |= kinds

    def _warn(self, state: SavedState, tensors: list[Tensor]) -> None:
        for tensor in tensors[:1]:
            _warn_of_missing_copy(state.inventory.name_of(tensor))


def _generators_in(batch: Batch) -> list[object]:
    """Such as one for each sample, by which a diffusion pipeline's images are made reproducible."""

    def among(things: list[object]) -> list[object]:
        held = (each for thing in things for each in (thing, *vars_of(thing).values()))
        return [each for each in held if is_generator(type(each))]

    # `objects` are only those of a long list's first items, which is quicker to look through at every step.
    return among([leaf for _, leaf in batch.objects]) and among([leaf for _, leaf in leaves(batch.data)])


def _further_arguments(batch: Batch) -> dict[int | str, object]:
    return dict([*enumerate(batch.args), *batch.kwargs.items()])


def _warn_of_missing_copy(name: str) -> None:
    logger.warning(
        "The step changes %s in place, as it had not done before, so there was no copy to put back after the error. "
        "That change may be made twice for this batch. From now on it is copied before each step.",
        name,
    )
