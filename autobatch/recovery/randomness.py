"""Saving and restoring random generators."""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

Restore = Callable[[], object]


class RandomState:
    """The global generators of Python, NumPy, torch and the devices, and any others given. Allocates no tensor."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[object] = ()) -> None:
        self._restorers = Generators(devices, generators).save()

    def restore(self) -> None:
        for restore in self._restorers:
            restore()


class Generators:
    """What `RandomState` covers, looked up once, for a caller that saves it at every step."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[object] = ()) -> None:
        owners = [random, torch.default_generator, *generators]
        self._savers: list[Callable[[], Restore]] = []
        for device in devices:
            if device.type == "cuda":
                owners.append(torch.cuda.default_generators[device.index])
            elif device.type != "cpu" and hasattr(module := torch.get_device_module(device), "get_rng_state"):
                self._savers.append(partial(_save_device, module, device))
        self._savers += map(_saver_of, owners)
        self._has_numpy = False

    def save(self) -> list[Restore]:
        if not self._has_numpy and (numpy_random := sys.modules.get("numpy.random")):  # it is imported lazily
            self._has_numpy = True
            self._savers.append(_NumpyGlobal(numpy_random).save)
        return [save() for save in self._savers]


class _NumpyGlobal:
    """NumPy copies its state out word by word, and most steps never draw from it. So look whether it has moved."""

    def __init__(self, module: Any) -> None:
        self._module, self._legacy = module, module.mtrand._rand
        self._bits: object = None
        self._memory: list[Any] = []
        self._seen: list[bytes] = []
        self._restore: Restore | None = None

    def save(self) -> Restore:
        if (bits := self._legacy._bit_generator) is not self._bits:
            self._bits, self._memory = bits, [_body_of(self._legacy), _body_of(bits)]
        now = [body.raw for body in self._memory]
        if self._restore is None or now != self._seen or type(bits) is not self._module.MT19937:
            self._seen, self._restore = now, _save_numpy(self._legacy)
        return self._restore


def _body_of(thing: object) -> ctypes.Array[ctypes.c_char]:
    """The C fields of an object, to be read only, and only while the object is held."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(thing).__basicsize__ - header)).from_address(id(thing) + header)


def is_generator(thing: object) -> bool:
    if isinstance(thing, torch.Generator | random.Random):
        return not isinstance(thing, random.SystemRandom)
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random is not None and isinstance(thing, numpy_random.Generator | numpy_random.RandomState)


def _saver_of(owner: Any) -> Callable[[], Restore]:
    if isinstance(owner, torch.Generator):
        return lambda: partial(_restore_torch, owner, owner.clone_state())
    if hasattr(owner, "getstate"):
        return lambda: partial(owner.setstate, owner.getstate())
    if hasattr(owner, "integers"):
        return lambda: partial(setattr, owner.bit_generator, "state", owner.bit_generator.state)
    return partial(_save_numpy, owner)


def _restore_torch(owner: torch.Generator, clone: torch.Generator) -> None:
    owner.set_state(clone.get_state())


def _save_numpy(owner: Any) -> Restore:
    return partial(owner.set_state, owner.get_state(legacy=False))


def _save_device(module: Any, device: torch.device) -> Restore:
    return partial(module.set_rng_state, module.get_rng_state(device), device)
