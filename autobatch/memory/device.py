"""What the search and the guard need from a device's memory."""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from autobatch.memory.forecast import Forecast, Trace
from autobatch.memory.storages import bytes_of

MOST_STEPS = 5  # that are run or replayed while waiting for an allocator's cache to stop growing
_NEGLIGIBLE_SHARE = 0.003


@dataclass
class Usage:
    """The most memory that some work held. It is filled in when the work ends, even by an error."""

    peak_bytes: int | None = None  # what counts against the limit: reserved bytes on a GPU
    tensor_peak_bytes: int | None = None
    trace: Trace | None = None


class DeviceMemory(ABC):
    """The memory of one device. A figure that the device cannot give is None."""

    # Whether a size can fail although its tensors add up to less than the limit.
    fragments = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def spills(self) -> bool:
        """Whether a full device goes on in host memory, slowly, where it would raise. Windows and WSL2 do that."""
        return False

    @abstractmethod
    def total_bytes(self) -> int | None: ...

    @abstractmethod
    def limit_bytes(self) -> int | None:
        """The most that this process could hold now, with what it already holds."""

    @abstractmethod
    def in_use_bytes(self) -> int | None:
        """What this process's tensors hold between trials."""

    @abstractmethod
    def measure(self, *, trace: bool = False) -> AbstractContextManager[Usage]:
        """Measure the enclosed work. With `trace`, record each allocation if the device can."""

    def collect_if_needed(self, known: Sequence[Tensor], limit_bytes: int | None) -> None:
        """Collect garbage, which is slow, only if enough memory is held beside the `known` tensors to matter."""
        unexplained_bytes = (self.in_use_bytes() or 0) - bytes_of(known, self.device)
        if unexplained_bytes > _NEGLIGIBLE_SHARE * (limit_bytes or self.limit_bytes() or 0):
            self.release()

    def other_processes_bytes(self) -> int:
        return 0

    def tested_limit_bytes(self, wanted_bytes: int) -> int | None:
        """The limit, after making sure as far as possible that `wanted_bytes` in all can really be had."""
        return self.limit_bytes()

    def free_bytes(self, wanted_bytes: int) -> int | None:
        """How much more this process can take. Beyond `wanted_bytes`, it need not be exact."""
        limit, in_use = self.limit_bytes(), self.in_use_bytes()
        return None if limit is None or in_use is None else limit - in_use

    def capped(self, budget_bytes: int | None) -> AbstractContextManager[None]:
        """Make allocations past the budget raise, where they would otherwise succeed, spill or kill the process."""
        return nullcontext()

    def loading(self) -> AbstractContextManager[object]:
        """Mark the drawing of a batch, whose operators differ in number from one batch size to the next."""
        return nullcontext()

    def run_update(self, update: Callable[[], object]) -> None:
        """Run an optimizer's update whose memory does not depend on the batch. A trace may reuse an earlier one."""
        update()

    def labelled(self, owner: str) -> AbstractContextManager[object]:
        """Put the enclosed operators down to `owner` in a trace."""
        return nullcontext()

    def name(self) -> str:
        return self.device.type

    def identity(self) -> str | None:
        """What ranks that sit on one accelerator have in common."""
        return None

    def may_defragment(self) -> bool:
        """Whether the allocator has a setting against fragmentation that is not in use."""
        return False

    def replay_allocations(self, forecast: Forecast, batch_size: int, budget_bytes: int) -> bool:
        """Make the forecast step's allocations without computing, and say whether they all succeeded."""
        return True

    def allocator_retries(self) -> int:
        """How often the allocator has had to flush its cache to satisfy a request."""
        return 0

    def device_allocations(self) -> int:
        """How often the allocator's cache has had to take memory from the device."""
        return 0

    def synchronize(self) -> None:  # noqa: B027
        """Wait for queued work. Raises if the device is lost."""

    def empty_cache(self) -> None:  # noqa: B027
        """Hand unused memory back to the system."""

    def release(self, generation: int = 2) -> int:
        """Collect garbage up to this generation, and empty the cache. Returns the bytes freed, if they are counted."""
        before = self.in_use_bytes() or 0
        gc.collect(generation)
        self.empty_cache()
        return before - (self.in_use_bytes() or 0)

    def rewind(self) -> None:
        """Return to the level at which the search began."""
        self.empty_cache()
