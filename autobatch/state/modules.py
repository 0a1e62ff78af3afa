"""The state of a few modules, saved around a forward pass that will be run again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from autobatch.distributed.model import is_wrapper_module
from autobatch.state.attributes import SavedAttributes
from autobatch.state.backup import Backup
from autobatch.state.inventory import own_attributes_of
from autobatch.state.saved import SMALL_ELEMENTS
from autobatch.torch_internals import base_of, own_buffers_of, own_parameters_of


class ModuleState:
    """Attributes and buffers, with the contents of the tensors that are small or whose ids are in `changing`.

    `others` are further objects and containers, such as a cache of keys and values that is passed from block to block.
    """

    def __init__(self, modules: Iterable[nn.Module], changing: Collection[int], others: Iterable[object] = ()) -> None:
        self._modules = [module for module in modules if not is_wrapper_module(module)]
        self._changing, self._others = changing, list(others)
        self.attributes = attributes = SavedAttributes(is_deep=False)
        for module in self._modules:
            attributes.add_tables([vars(module), own_buffers_of(module)])
            attributes.add([*own_attributes_of(module).values(), *own_buffers_of(module).values()])
        held = [each for each in attributes.tensors if not each.requires_grad and base_of(each) is None]
        weights = (each for module in self._modules for each in own_parameters_of(module).values())
        self._backup = Backup(on_device=True)
        self._backup.add(each for each in held if each.numel() <= SMALL_ELEMENTS)
        self._backup.add(each for each in (*held, *weights) if id(each) in changing)
        for other in self._others:
            attributes.add([vars(other) if hasattr(other, "__dict__") else other])

    def restore(self) -> None:
        self.attributes.restore()
        self._backup.restore()

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to the saved state inside the block, and then return to the present one."""
        present = ModuleState(self._modules, self._changing, self._others)
        try:
            self.restore()
            yield
        finally:
            present.restore()
