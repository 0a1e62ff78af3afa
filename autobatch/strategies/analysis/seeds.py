"""Which operators are random, and the state from which one draws, which shows whether the step has seeded it."""

from __future__ import annotations

from typing import Any

import torch

from autobatch.memory.storages import tensors_among
from autobatch.state.rng import default_generator_of
from autobatch.strategies.analysis.sites import is_wrappers_own
from autobatch.torch_internals import without_torch_function


def is_random(operator: Any, arguments: dict[str, Any]) -> bool:
    """Whether this call draws from a generator for the step."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()) or is_wrappers_own():
        return False
    return all(arguments.get(name, True) for name in ("dropout_p", "dropout"))  # as in attention and recurrent layers


def random_state_for(arguments: dict[str, Any]) -> int | None:
    """A hash of the state of a random operator's generator, or None if that is out of reach."""
    devices = [arguments.get("device"), *(each.device for each in tensors_among(list(arguments.values())))]
    generator = arguments.get("generator") or default_generator_of(next(filter(None, devices), torch.device("cpu")))
    with without_torch_function():  # or the trace would take `tolist` for the step's own
        return None if generator is None else hash(bytes(generator.get_state().tolist()))
