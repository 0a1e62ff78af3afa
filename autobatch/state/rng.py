"""Saving and restoring random number generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

Restore = Callable[[], object]


class RandomGenerators:
    """The global generators of Python, NumPy, torch and the devices, and any that are among `things`."""

    def __init__(self, devices: Iterable[torch.device], things: Iterable[object] = ()) -> None:
        self._owners: list[Any] = [random, torch.default_generator, *filter(is_generator, things)]
        for device in devices:
            if device.type == "cuda":
                self._owners.append(torch.cuda.default_generators[device.index])
            elif device.type != "cpu" and hasattr(torch.get_device_module(device), "get_rng_state"):
                self._owners.append(device)

    def save(self) -> Restore:
        """A function that brings them back to where they are now, as often as it is called. Allocates no tensor."""
        numpy_random = sys.modules.get("numpy.random")  # it may be imported at any time
        restorers = [_save(owner) for owner in (*self._owners, numpy_random) if owner is not None]
        return lambda: [restore() for restore in restorers]


def is_generator(thing: object) -> bool:
    if isinstance(thing, torch.Generator | random.Random):
        return not isinstance(thing, random.SystemRandom)
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random is not None and isinstance(thing, numpy_random.Generator | numpy_random.RandomState)


def _save(owner: Any) -> Restore:
    if isinstance(owner, torch.Generator):
        clone = owner.clone_state()
        return lambda: owner.set_state(clone.get_state())
    if isinstance(owner, torch.device):
        module = torch.get_device_module(owner)
        return partial(module.set_rng_state, module.get_rng_state(owner), owner)
    if hasattr(owner, "getstate"):
        return partial(owner.setstate, owner.getstate())
    if hasattr(owner, "get_state"):
        return partial(owner.set_state, owner.get_state(legacy=False))
    return partial(setattr, owner.bit_generator, "state", owner.bit_generator.state)
