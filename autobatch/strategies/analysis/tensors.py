"""Which value each tensor of a traced run holds, although views share memory and are written in place."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from autobatch.memory.storages import dense_parts, storages_of
from autobatch.strategies.analysis.records import Ref
from autobatch.torch_internals import is_fake


@dataclass
class _Memory:
    """A storage that the run has made: what is known of its tensors, by their layouts, and the writes to it."""

    views: dict[object, tuple[int, int]] = field(default_factory=dict)
    writes: list[Ref] = field(default_factory=list)


class KnownTensors:
    """Gives each tensor a ref, whose id changes with each write. It keeps no tensor alive."""

    def __init__(self) -> None:
        # What tells apart the tensors that no operator made, by the ids of their refs. It is the same in every run.
        self.sources: dict[int, object] = {}
        self._ids = count()
        self._known = WeakIdKeyDictionary()  # for each tensor: its id, and how many writes its storage had had
        self._memory: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()

    def define(self, tensor: Tensor, identity: int | None = None, *, is_new: bool = False) -> Ref:
        """With `is_new`, its memory is the run's own."""
        ref = Ref.of(tensor, next(self._ids) if identity is None else identity)
        storages = storages_of([tensor])
        for storage in storages if is_new else ():
            self.add_storage(storage)
        memories = list(filter(None, map(self._memory.get, storages)))
        self._known[tensor] = known = ref.id, sum(len(each.writes) for each in memories)
        if len(memories) == len(storages) == 1:
            memories[0].views[_layout_of(tensor)] = known
        return ref

    def add_storage(self, storage: UntypedStorage) -> None:
        if storage not in self._memory:
            self._memory[storage] = _Memory()

    def add_write(self, storage: UntypedStorage, ref: Ref) -> None:
        if storage in self._memory:
            self._memory[storage].writes.append(ref)

    def assign_data(self, tensor: Tensor, data: Tensor) -> None:
        self.look_up(data)
        self._known[tensor] = self._known[data]

    def look_up(self, tensor: Tensor) -> tuple[Ref, list[Ref]]:
        """Its last ref, and the writes through other views since."""
        if tensor not in self._known:
            self._adopt(tensor)
        identity, writes_seen = self._known[tensor]
        return Ref.of(tensor, identity), self.writes_to(tensor)[writes_seen:]

    def writes_to(self, tensor: Tensor) -> list[Ref]:
        return [ref for each in storages_of([tensor]) if (memory := self._memory.get(each)) for ref in memory.writes]

    def outlives_run(self, tensor: Tensor) -> bool:
        return not all(map(self._memory.__contains__, storages_of([tensor])))

    def _adopt(self, tensor: Tensor) -> None:
        """No operator made this tensor. It may only wrap one's result anew, as `nn.Parameter` and `as_subclass` do."""
        storages = storages_of([tensor])
        memory = self._memory.get(storages[0]) if len(storages) == 1 else None
        if memory is not None and (known := memory.views.get(_layout_of(tensor))):
            self._known[tensor] = known
        else:
            self.sources[self.define(tensor).id] = _source_of(tensor)


def _layout_of(tensor: Tensor) -> object:
    """Equal for two tensors of one storage only if they hold the same values."""
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    return (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype) if is_plain else object()


def _source_of(tensor: Tensor) -> object:
    """Equal in two runs only if the tensor, or its memory, lasts through both."""
    if isinstance(tensor, nn.Parameter) or is_fake(tensor):  # a wrapper may move a parameter's memory between runs
        return "tensor", WeakIdRef(tensor)
    return "memory", [(weakref.ref(part.untyped_storage()), part.storage_offset()) for part in dense_parts(tensor)]
