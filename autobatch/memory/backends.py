"""Choosing the back end for a device."""

from __future__ import annotations

import torch

from autobatch.memory.accelerator import AcceleratorMemory
from autobatch.memory.cpu import CpuMemory
from autobatch.memory.cuda import CudaMemory
from autobatch.memory.device import DeviceMemory


def memory_of(device: torch.device) -> DeviceMemory:
    if device.type == "cpu":
        return CpuMemory()
    if device.type == "cuda":  # ROCm too
        return CudaMemory(device)
    return AcceleratorMemory(device)
