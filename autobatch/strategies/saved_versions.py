"""Autograd's check that a tensor saved for backward has not been changed in place.

torch leaves it out under saved tensor hooks, and so under checkpointing and offloading. A model that it would refuse
then trains on wrong gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from autobatch.torch_internals import current_saved_tensors_hooks, version_of


def changed_in_place(tensor: Tensor, where: str) -> RuntimeError:
    """In torch's words, which users search for and `is_from_recomputing` knows."""
    return RuntimeError(
        f"A tensor needed for gradient computation has been modified by an inplace operation {where}: "
        f"{tensor.dtype} {list(tensor.shape)}. Use the out-of-place form, such as `x = x + y` for `x += y`."
    )


class SavedVersions:
    """The check for one checkpointed call. Both of its passes save the same tensors in the same order."""

    def __init__(self, module_name: str) -> None:
        self._module_name, self._changed = module_name, set[int]()

    def forward_pass(self) -> saved_tensors_hooks:
        """Raises only when backward asks for a changed tensor, as autograd does. It may never need that one."""
        (pack, unpack), positions = current_saved_tensors_hooks(), count()

        def checked(packed: tuple[int, Any]) -> Tensor:
            tensor = unpack(packed[1])  # the first of these runs the recomputation
            if packed[0] in self._changed:
                raise changed_in_place(tensor, f"in {self._module_name}")
            return tensor

        return saved_tensors_hooks(_InFrontOf(pack, lambda tensor: (next(positions), pack(tensor))), checked)

    @contextmanager
    def recomputation(self) -> Iterator[None]:
        pack, unpack = current_saved_tensors_hooks()
        saved: list[tuple[Tensor, int]] = []

        def noted(tensor: Tensor) -> Any:
            saved.append((tensor, version_of(tensor)))
            return pack(tensor)

        try:
            with saved_tensors_hooks(_InFrontOf(pack, noted), unpack):
                yield
        finally:
            self._changed = {index for index, (tensor, version) in enumerate(saved) if version_of(tensor) != version}
            saved.clear()


class _InFrontOf:
    """A hook with the attributes of the one that it calls, by which torch tells its own hooks from a user's."""

    def __init__(self, original: Callable[[Tensor], Any], hook: Callable[[Tensor], Any]) -> None:
        self._original, self._hook = original, hook

    def __call__(self, tensor: Tensor) -> Any:
        return self._hook(tensor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
