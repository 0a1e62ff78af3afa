"""Saving and restoring random number generators."""

from __future__ import annotations

import pickle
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
        owners: list[Any] = [random, torch.default_generator, *(x for x in things if is_generator(type(x)))]
        for device in devices:
            if device.type == "cuda":
                owners.append(default_generator_of(device))
            elif device.type not in ("cpu", "meta") and hasattr(torch.get_device_module(device), "get_rng_state"):
                owners.append(device)
        self._savers = list(map(_saver_of, owners))
        self._torchs = [each for each in owners if isinstance(each, torch.Generator)]
        self._outside_torch = [each for each in owners if not isinstance(each, torch.Generator | torch.device)]

    def positions_outside_torch(self) -> bytes:
        """Changes whenever one of Python's or NumPy's generators is drawn from."""
        # NumPy imports its generator at first use. Done here, that cannot be mistaken for a draw later.
        owners = [*self._outside_torch, *filter(None, [getattr(sys.modules.get("numpy"), "random", None)])]
        return pickle.dumps([_saver_of(owner)().args[-1] for owner in owners])  # type: ignore[attr-defined]

    def advance_torch(self) -> None:
        """Draw once from each of torch's generators."""
        for generator in self._torchs:
            torch.rand(1, generator=generator, device=generator.device)

    def save(self) -> Restore:
        """A function that brings them back to where they are now, as often as it is called. Allocates no tensor."""
        numpy_random = sys.modules.get("numpy.random")  # it may be imported at any time
        restorers = [save() for save in self._savers]
        if numpy_random is not None:
            restorers.append(partial(numpy_random.set_state, numpy_random.get_state(legacy=False)))
        return lambda: [restore() for restore in restorers]


def default_generator_of(device: torch.device) -> torch.Generator | None:
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator if device.type == "cpu" else None


def reseed_cudnn(devices: Iterable[torch.device]) -> None:
    """Tie the dropout of cuDNN's recurrent layers to the generator's present state.

    It draws from a state of its own, which torch derives again only after the device's generator has been set.
    """
    for device in devices:
        if device.type == "cuda" and (generator := default_generator_of(device)):
            generator.set_state(generator.get_state())


def is_generator(kind: type) -> bool:
    if issubclass(kind, torch.Generator | random.Random):
        return not issubclass(kind, random.SystemRandom)
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random is not None and issubclass(kind, numpy_random.Generator | numpy_random.RandomState)


def _saver_of(owner: Any) -> Callable[[], Restore]:
    if isinstance(owner, torch.Generator):
        return lambda: partial(lambda clone: owner.set_state(clone.get_state()), owner.clone_state())
    if isinstance(owner, torch.device):
        module = torch.get_device_module(owner)
        return lambda: partial(module.set_rng_state, module.get_rng_state(owner), owner)
    if hasattr(owner, "getstate"):
        return lambda: partial(owner.setstate, owner.getstate())
    if hasattr(owner, "get_state"):
        return lambda: partial(owner.set_state, owner.get_state(legacy=False))
    return lambda: partial(setattr, owner.bit_generator, "state", owner.bit_generator.state)
