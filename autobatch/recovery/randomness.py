"""Saving and restoring random generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch


class RandomState:
    """The global generators of Python, NumPy, torch and the devices, and any others given. Allocates no tensor."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[object] = ()) -> None:
        owners = [random, torch.default_generator, *generators]
        if numpy_random := sys.modules.get("numpy.random"):
            owners.append(numpy_random)
        self._restorers = [_save(owner) for owner in owners]
        for device in devices:
            if device.type == "cuda":
                self._restorers.append(_save(torch.cuda.default_generators[device.index]))
            elif device.type != "cpu" and hasattr(module := torch.get_device_module(device), "get_rng_state"):
                self._restorers.append(partial(module.set_rng_state, module.get_rng_state(device), device))

    def restore(self) -> None:
        for restore in self._restorers:
            restore()


def is_generator(thing: object) -> bool:
    if isinstance(thing, torch.Generator | random.Random):
        return not isinstance(thing, random.SystemRandom)
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random is not None and isinstance(thing, numpy_random.Generator | numpy_random.RandomState)


def _save(owner: Any) -> Callable[[], object]:
    if isinstance(owner, torch.Generator):
        clone = owner.clone_state()
        return lambda: owner.set_state(clone.get_state())
    if hasattr(owner, "getstate"):
        return partial(owner.setstate, owner.getstate())
    if hasattr(owner, "bit_generator") and hasattr(owner, "integers"):
        return partial(setattr, owner.bit_generator, "state", owner.bit_generator.state)
    return partial(owner.set_state, owner.get_state(legacy=False))
