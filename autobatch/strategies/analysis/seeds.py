"""Reading the state from which a random operator draws, which shows whether the step has seeded it."""

from __future__ import annotations

from typing import Any

import torch

from autobatch.memory.storages import tensors_among
from autobatch.state.rng import default_generator_of
from autobatch.strategies.analysis.sites import is_wrappers_own
from autobatch.torch_internals import without_torch_function


def random_state_for(operator: Any, arguments: dict[str, Any]) -> int | None:
    """A hash of that state, or None if the operator draws nothing or its generator is out of reach."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()) or is_wrappers_own():
        return None
    if not all(arguments.get(name, True) for name in ("dropout_p", "dropout")):  # as in attention and recurrent layers
        return None
    devices = [arguments.get("device"), *(each.device for each in tensors_among(list(arguments.values())))]
    generator = arguments.get("generator") or default_generator_of(next(filter(None, devices), torch.device("cpu")))
    with without_torch_function():  # or the trace would take `tolist` for the step's own
        return None if generator is None else hash(bytes(generator.get_state().tolist()))
