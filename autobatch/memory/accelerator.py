"""MPS, XPU and other accelerators: whatever figures their torch module offers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autobatch.memory.device import DeviceMemory, Usage
from autobatch.patching import changed_setting


class AcceleratorMemory(DeviceMemory):
    """The memory of an accelerator other than CUDA."""

    def _ask(self, name: str, *args: object) -> Any:
        """Call the device module's function, or give None: having the function is no proof that it works."""
        function = getattr(getattr(torch, self.device.type, None), name, None)
        try:
            return None if function is None else function(*args)
        except RuntimeError:
            return None

    def total_bytes(self) -> int | None:
        if info := self._ask("mem_get_info", self.device):
            return int(info[1])
        return self._ask("recommended_max_memory") or None

    def limit_bytes(self) -> int | None:
        if info := self._ask("mem_get_info", self.device):
            return int(info[0] + (self._ask("memory_reserved", self.device) or 0))
        return self.total_bytes()

    def in_use_bytes(self) -> int | None:
        return self._ask("memory_allocated", self.device) or self._ask("current_allocated_memory") or None

    @contextmanager
    def capped(self, budget_bytes: int | None) -> Iterator[None]:
        if budget_bytes is None or not (total := self.total_bytes()):
            yield
            return
        is_mps = self.device.type == "mps"  # which has one device, and no way to read its fraction
        device = () if is_mps else (self.device,)
        default = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7)) if is_mps else 1.0
        share = budget_bytes / total

        def cap() -> Callable[[], object]:
            fraction = self._ask("get_per_process_memory_fraction", *device) or default
            self._ask("set_per_process_memory_fraction", min(share, fraction or 1.0), *device)
            return lambda: self._ask("set_per_process_memory_fraction", fraction, *device)

        with changed_setting(("memory fraction", self.device), cap):
            yield

    @contextmanager
    def measure(self, *, trace: bool = False) -> Iterator[Usage]:
        usage = Usage()
        self._ask("reset_peak_memory_stats", self.device)
        try:
            yield usage
            self.synchronize()
        finally:
            # MPS keeps no peak, but its cache has not been emptied since the work began.
            peak = self._ask("max_memory_reserved", self.device) or self._ask("driver_allocated_memory")
            usage.peak_bytes = peak or None
            usage.tensor_peak_bytes = self._ask("max_memory_allocated", self.device) or usage.peak_bytes

    def synchronize(self) -> None:
        if synchronize := getattr(getattr(torch, self.device.type, None), "synchronize", None):
            synchronize()

    def empty_cache(self) -> None:
        self._ask("empty_cache")
