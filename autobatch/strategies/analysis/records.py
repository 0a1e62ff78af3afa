"""What a trace is made of: tensors as they were, operators, and calls of modules."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autobatch.data.structure import Path
from autobatch.strategies.analysis.fingerprints import Fingerprint
from autobatch.strategies.analysis.sites import Site

# One call of an operator, named so that it can be found again in another run: where, which, and the how-manieth.
Key = tuple[Site, str, int]


class Ref(NamedTuple):
    """A tensor as it was at one point of a trace."""

    id: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor, identity: int) -> Ref:
        # A nested tensor has no plain shape. With two axes that grow, it is never taken for rows that can be sliced.
        shape = (tensor.size(0),) * 2 if tensor.is_nested else tuple(tensor.shape)
        return cls(identity, shape, tensor.dtype, tensor.requires_grad)


@dataclass
class Op:
    """One operator. A result that leaves torch, as from `item()`, is in `result`."""

    name: str
    key: Key
    arguments: dict[str, Any]
    outputs: list[Ref]
    is_pointwise: bool = False
    is_compiled: bool = False
    is_wrappers_own: bool = False
    is_dtensors_own: bool = False
    is_for_show: bool = False  # its result only goes into a message
    is_grad_enabled: bool = False
    is_random: bool = False
    random_state: int | None = None  # for a random operator, a hash of its generator's state
    fingerprint: Fingerprint | None = None  # of a tensor that is made from Python's or NumPy's values
    function: list[Any] | None = None  # of a torch function's first operator: that function's name and plain arguments
    result: Any = None
    number: Any = None  # the very object that the step got from a tensor of one element
    is_returned: bool = False  # the step's output holds that very list, and not one made from it

    def inputs(self) -> list[tuple[str, Ref]]:
        listed = ((name, value if type(value) is list else [value]) for name, value in self.arguments.items())
        return [(name, each) for name, values in listed for each in values if isinstance(each, Ref)]


@dataclass
class ModuleCall:
    """One call of a module: its range of operators, and the leaves that went in and came out."""

    module: nn.Module
    caller: Site
    start: int
    inputs: dict[Path, Any]
    parent: ModuleCall | None = field(default=None, repr=False)  # the call within which it ran
    stop: int | None = None  # None if it raised
    has_changed_inputs: bool = False
    has_recording_hook: bool = False  # on a module inside it, which the step had registered before this call
    has_custom_backward: bool = False
    has_reentrant_checkpoint: bool = False
    outputs: dict[Path, Any] = field(default_factory=dict)
