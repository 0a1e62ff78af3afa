"""Out-of-memory errors on demand, for testing your own recovery on a CPU."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field
from torch import nn

from autobatch.data.structure import tensors_in
from autobatch.errors import InvalidArgumentError
from autobatch.memory import host
from autobatch.memory.counter import StorageCounter
from autobatch.memory.storages import live_storages
from autobatch.settings import Count, Settings
from autobatch.step.base import current_trial
from autobatch.units import format_bytes, parse_memory_limit

__all__ = ["Fault", "inject_oom", "memory_limit"]


@dataclass
class Fault:
    """An injected fault. `fired` counts the errors raised, so that a test can check that it took place."""

    fired: int = 0


@contextmanager
def memory_limit(limit: float | str) -> Iterator[Fault]:
    """Raise `torch.OutOfMemoryError` from any operator that takes this process's CPU tensors past `limit`.

    Tensors that exist already count. Scratch memory inside a kernel does not, and compiled models run eagerly.
    """
    counter = _LimitedCounter(parse_memory_limit(limit).in_bytes(host.total_bytes()))
    with counter.watch():
        yield counter.fault


class _LimitedCounter(StorageCounter):
    """A count of storages that raises when it passes a limit."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__(torch.device("cpu"))
        self.fault, self._limit_bytes = Fault(), limit_bytes
        gc.collect()
        for storage in live_storages(self.device):
            self.add(storage)

    def grew(self, nbytes: int) -> None:
        if self.held_bytes > self._limit_bytes:
            self.recount()
        if self.held_bytes > self._limit_bytes:
            self.fault.fired += 1
            raise torch.OutOfMemoryError(
                f"CPU out of memory. Tried to allocate {nbytes} bytes with {format_bytes(self.held_bytes - nbytes)} "
                f"held, under autobatch.testing.memory_limit({self._limit_bytes})."
            )


class _Injection(Settings):
    """The keywords of `inject_oom`."""

    phase: Literal["forward", "backward"]
    above: int = Field(ge=0)
    after: int = Field(ge=0)
    times: Count | None


@contextmanager
def inject_oom(
    module: nn.Module,
    *,
    phase: Literal["forward", "backward"] = "forward",
    above: int | None = None,
    after: int = 0,
    times: int | None = None,
) -> Iterator[Fault]:
    """Make `module` raise `torch.OutOfMemoryError`. Enter it before a compiled model's first call, or it is ignored.

    Args:
        phase: Raise before the module's forward pass, or before its backward pass.
        above: Raise only when its first input has more rows than this.
        after: Let this many such passes succeed first.
        times: How often to raise. The default is once, or with `above`, always.
    """
    if not isinstance(module, nn.Module):
        raise InvalidArgumentError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
    times = 1 if times is None and above is None else times
    plan = _Injection.checked(phase=phase, above=above or 0, after=after, times=times)
    fault, passes = Fault(), 0

    def fire(_: object = None) -> None:
        nonlocal passes
        passes += 1
        if passes > plan.after and fault.fired != plan.times:
            fault.fired += 1
            raise torch.OutOfMemoryError(f"Out of memory, injected into the {phase} pass of {type(module).__name__}.")

    def applies(args: Any, kwargs: Any) -> bool:
        rows = next((tensor.size(0) for tensor in tensors_in((args, kwargs)) if tensor.ndim), 0)
        trial = current_trial.get()  # the analysis keeps no activations, and is not one of the passes that are counted
        return not (trial and trial.is_analysis) and (above is None or rows > plan.above)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_forward(_: nn.Module, args: Any, kwargs: Any) -> None:
        if applies(args, kwargs):
            fire()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if applies(args, kwargs) and (outputs := [tensor for tensor in tensors_in(output) if tensor.requires_grad]):
            torch.autograd.graph.register_multi_grad_hook(outputs, fire, mode="any")

    if phase == "forward":
        hook = module.register_forward_pre_hook(before_forward, with_kwargs=True)
    else:
        hook = module.register_forward_hook(after_forward, with_kwargs=True)
    with hook:
        yield fault
