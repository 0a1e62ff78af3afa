"""The protocol through which DDP, FSDP1 and FSDP2 are reset after a failure."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

# An object and the name of an attribute in which it keeps gradient state. The attribute may be absent.
Slot = tuple[Any, str]


class Wrapper(ABC):
    """One root of DDP, FSDP1 or FSDP2. Making one changes nothing and raises if it could not be reset in full."""

    def __init__(self, root: Any) -> None:
        self.root = root

    @abstractmethod
    def reset(self) -> None:
        """Return to the state between steps, with no gradients. Issues no collective."""

    @abstractmethod
    def gradient_slots(self) -> Iterator[Slot]:
        """Where gradient state lives between steps, other than in the `.grad` of the model's parameters."""

    @abstractmethod
    def process_groups(self) -> list[Any]: ...

    @abstractmethod
    def ranks_spanned(self) -> int:
        """How many ranks share the data between them."""

    def initialize(self) -> None:  # noqa: B027
        """Do now the set-up that the first forward pass would do."""

    def gradients_restored(self) -> None:  # noqa: B027
        """Called when gradients from before a reset have been put back."""

    def helpers_restored(self) -> None:  # noqa: B027
        """Called when the `stateful_helpers` have been put back."""

    def compute_device(self) -> torch.device | None:
        return None

    def gathered_bytes(self) -> int:
        """About the most that gathered parameters take at once."""
        return 0

    def unit_bytes(self) -> list[int]:
        """The gathered size of each unit."""
        return []

    def stateful_helpers(self) -> list[object]:
        """Objects outside the model that a step changes."""
        return []

    def hooks_on_each_micro_batch(self) -> list[Any]:
        """The communication hooks that `deferred_sync` does not put off."""
        return []

    def deferred_sync(self) -> AbstractContextManager[object]:
        """Leave gradient reduction to a later micro-batch, if that costs no memory."""
        return nullcontext()
