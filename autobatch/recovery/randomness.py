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


class Generators:
    """The global generators of Python, NumPy, torch and the devices, and any that are among `things`."""

    def __init__(self, devices: Iterable[torch.device], things: Iterable[object] = ()) -> None:
        owners = [torch.default_generator, *filter(is_generator, things)]
        self._savers: list[Callable[[], Restore]] = [_python_saver()]
        for device in devices:
            if device.type == "cuda":
                owners.append(torch.cuda.default_generators[device.index])
            elif device.type != "cpu" and hasattr(module := torch.get_device_module(device), "get_rng_state"):
                self._savers.append(partial(_save_device, module, device))
        self._savers += map(_saver_of, owners)
        self._has_numpy = False

    def save(self) -> Restore:
        """A function that brings them back to where they are now, as often as it is called. Allocates no tensor."""
        if not self._has_numpy and (numpy_random := sys.modules.get("numpy.random")):  # it is imported lazily
            self._has_numpy = True
            self._savers.append(_numpy_saver(numpy_random))
        return partial(_restore_all, [save() for save in self._savers])


def _restore_all(restorers: list[Restore]) -> None:
    for restore in restorers:
        restore()


class _SavedWhenMoved:
    """Python and NumPy copy a generator's state out word by word, and most steps never draw from either."""

    def __init__(self, fingerprint: Callable[[], object], save: Callable[[], Restore]) -> None:
        self._fingerprint, self._save = fingerprint, save
        self._seen, self._restore = fingerprint(), save()

    def __call__(self) -> Restore:
        if (now := self._fingerprint()) != self._seen:
            self._seen, self._restore = now, self._save()
        return self._restore


def _python_saver() -> Callable[[], Restore]:
    owner: Any = random.getstate.__self__  # type: ignore[attr-defined]
    fields = _fields_of(owner)
    return _SavedWhenMoved(lambda: (fields.raw, owner.gauss_next), _saver_of(owner))


def _numpy_saver(module: Any) -> Callable[[], Restore]:
    if not hasattr(module, "get_bit_generator"):  # before NumPy 1.24
        return _saver_of(module)
    owner, bits = module.get_state.__self__, module.get_bit_generator()
    fields, bits_fields = _fields_of(owner), _fields_of(bits)

    def fingerprint() -> object:
        is_usual = module.get_bit_generator() is bits and type(bits) is module.MT19937  # which holds its state inline
        return (fields.raw, bits_fields.raw) if is_usual else object()

    return _SavedWhenMoved(fingerprint, _saver_of(owner))


def _fields_of(thing: object) -> ctypes.Array[ctypes.c_char]:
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
