"""The state of a few modules, saved around a forward pass that will be run again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from weakref import ref

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from autobatch.distributed.model import flattened_weights_in
from autobatch.memory.storages import is_leaf, storages_of
from autobatch.state.arrays import SavedArrays, has_own_memory
from autobatch.state.attributes import SavedAttributes
from autobatch.state.backup import Backup
from autobatch.state.containers import CONTAINERS, affordable, container_class
from autobatch.state.inventory import own_attributes_of, tables_with_state_on
from autobatch.state.reachable import slots_of, vars_of
from autobatch.state.requires_grad import SavedRequiresGrad
from autobatch.state.saved import SMALL_ELEMENTS
from autobatch.state.variables import Variables
from autobatch.state.wrapper_attributes import attributes_of, without
from autobatch.torch_internals import base_of, own_buffers_of, own_parameters_of, submodules_of, version_of

_TOTAL_ELEMENTS = 1024  # a larger tensor with a graph is an activation, which is too dear to copy for each block


def save_attributes(modules: Collection[nn.Module], *, with_weights: bool = False) -> SavedAttributes:
    """Which values the modules hold, but not the contents of their tensors."""
    attributes, flattened = SavedAttributes(is_deep=False), flattened_weights_in(modules)
    tables, values = [], []
    for module in modules:
        own = [attributes_of(module), *([own_parameters_of(module)] if with_weights else [])]
        tables += [without(table, flattened.get(module)) for table in own]
        tables += [vars(each) for each in own_parameters_of(module).values() if with_weights and each is not None]
        tables += [own_buffers_of(module), *filter(None, [submodules_of(module)])]
        values += [*own_attributes_of(module).values(), *own_buffers_of(module).values()]
        on_weights = tables_with_state_on(own_parameters_of(module).values()) if with_weights else []
        values += [value for table in on_weights for value in table.values()]
    attributes.add_tables(tables)
    attributes.add(values)
    return attributes


class ModuleState:
    """Attributes and buffers, with the contents of the tensors that are small or whose ids are in `changing`.

    `others` are further objects and containers, such as a cache of keys and values that is passed from block to block.
    `with_weights` also undoes assignments to parameters and to their `.data`, which must be left alone under FSDP.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        changing: Collection[int],
        others: Sequence[object] = (),
        *,
        with_weights: bool = False,
    ) -> None:
        self._modules = list(modules)
        objects = [each for each in others if not (isinstance(each, Tensor) or type(each) in CONTAINERS)]
        self._changing, self._variables = changing, [each for each in objects if isinstance(each, Variables)]
        self._variables += map(Variables, filter(slots_of, objects))
        self.attributes = attributes = save_attributes(self._modules, with_weights=with_weights)
        attributes.add_tables(self._variables)
        attributes.add(others)
        attributes.add(value for each in objects for value in (vars_of(each), *slots_of(each).values()))
        attributes.add_tables(list(affordable([*(x for x in objects if container_class(x)), *attributes.long])))
        held = [each for each in attributes.met() if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
        whole = [each for each in held if base_of(each) is None and (type(each) is Tensor or not each.requires_grad)]
        weights = [each for module in self._modules for each in own_parameters_of(module).values()]
        self._with_weights = with_weights
        self._requires_grad = SavedRequiresGrad(each for each in weights if isinstance(each, nn.Parameter))
        attributes.add_data_of([*(each for each in whole if each.grad_fn is None), *(weights if with_weights else ())])
        self._backup = Backup(on_device=True)
        self._backup.add(
            each for each in whole if each.numel() <= (_TOTAL_ELEMENTS if each.requires_grad else SMALL_ELEMENTS)
        )
        self._backup.add(each for each in (*whole, *weights) if id(each) in changing)
        small = (each for each in attributes.arrays if each.size <= SMALL_ELEMENTS and has_own_memory(each))
        self._arrays = SavedArrays(small)
        self._versions = [(ref(each), version_of(each)) for each in held if not (is_lazy(each) or each.is_inference())]

    def _written(self) -> list[Tensor]:
        return [x for weak, version in self._versions if (x := weak()) is not None and version_of(x) != version]

    def unrestorable(self, *, with_graphs: bool) -> list[Tensor]:
        """The tensors that were changed in place and have no backup or, `with_graphs`, a graph that has grown.

        Buffers are left out: DDP rewrites them with the same values, and those that really change are in `changing`.
        """
        buffers = {id(each) for module in self._modules for each in own_buffers_of(module).values()}
        return [
            each
            for each in self._written()
            if (with_graphs and not is_leaf(each))
            or not (id(each) in buffers or all(storage in self._backup for storage in storages_of([each])))
        ]

    def detach_replaced(self) -> None:
        self.attributes.detach_replaced(self._written())

    def restore(self) -> None:
        self.attributes.restore()
        self._requires_grad.restore()
        self._backup.restore()
        self._arrays.restore()

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to the saved state inside the block, and then return to the present one."""
        present = ModuleState(self._modules, self._changing, self._variables, with_weights=self._with_weights)
        # What the modules have handed on since, such as a running total, is written to as well.
        present.attributes.add_containers_of(self.attributes)
        present._backup.add_storages(self._backup.storages())
        present._arrays = SavedArrays(self._arrays.arrays)
        try:
            self.restore()
            yield
        finally:
            present.restore()
