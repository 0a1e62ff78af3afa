"""Undoing the hooks that a step registered before it failed, since it will register them again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from autobatch.torch_internals import HookTable, hook_tables_of_module, hook_tables_of_tensor


def remove_module_hooks_since(first_id: int, modules: Iterable[nn.Module]) -> bool:
    """Returns whether there were any."""
    added = [(table, key) for each in modules for table in hook_tables_of_module(each) for key in table]
    added = [(table, key) for table, key in added if key >= first_id]
    for table, key in added:
        del table[key]
    return bool(added)


def retire_tensor_hooks_since(first_id: int, tensors: Iterable[Tensor]) -> None:
    """These stay until they are replaced, as a library that hooks a weight at its first use may not do so again."""
    for table in (table for each in tensors for table in hook_tables_of_tensor(each)):
        for key, hook in list(table.items()):
            if key >= first_id and not isinstance(hook, _UntilReplaced):
                table[key] = _UntilReplaced(table, key)


class _UntilReplaced:
    """A hook that removes itself once the same code has been registered on its tensor again."""

    def __init__(self, table: HookTable, key: int) -> None:
        self.func, self._table, self._key, self._next_id = table[key], table, key, RemovableHandle.next_id

    def __call__(self, tensor: Tensor) -> Any:
        if any(key >= self._next_id and _code_of(hook) is _code_of(self) for key, hook in self._table.items()):
            del self._table[self._key]
            return None
        return self.func(tensor)


def _code_of(hook: Callable[..., Any]) -> object:
    """What stays the same when a closure, a method or a callable object is made anew."""
    if isinstance(hook, partial | _UntilReplaced):
        return _code_of(hook.func)
    return getattr(hook, "__code__", type(hook))
