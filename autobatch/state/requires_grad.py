"""Saving which tensors require gradients, which a step may change, as a GAN's does to its discriminator."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from autobatch.memory.storages import is_leaf


class SavedRequiresGrad:
    """The `requires_grad` of some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._saved = [each.requires_grad for each in self._tensors]

    def changed(self) -> list[Tensor]:
        """The leaves that have been frozen or unfrozen since."""
        pairs = zip(self._tensors, self._saved, strict=True)
        return list({id(each): each for each, saved in pairs if each.requires_grad != saved and is_leaf(each)}.values())

    def restore(self) -> None:
        for tensor in self.changed():
            tensor.requires_grad_(not tensor.requires_grad)
