"""Making a model ready for its next step after one has failed."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.errors import InvalidArgumentError
from autobatch.memory.backends import memory_of
from autobatch.memory.device import DeviceMemory
from autobatch.memory.storages import is_leaf
from autobatch.parallel.model import WrappedModel


def reshard_and_cleanup(model: nn.Module, optimizer: Optimizer | Iterable[Optimizer] | None = None) -> None:
    """After a failed step, shard every FSDP parameter again and free gradients and gathered copies.

    Call it on every rank, after leaving the `except` block: until then the error holds the step's activations.
    It discards accumulated gradients, and leaves weights and optimizer state alone. It is harmless on a healthy or
    unwrapped model, and when repeated.
    """
    optimizers = as_optimizers(optimizer)
    wrapped = WrappedModel(model)
    is_meta = any(parameter.is_meta for parameter in model.parameters())
    clean_up(wrapped, parameters_of(optimizers), memory_of(torch.device("cpu") if is_meta else wrapped.device()))


def clean_up(model: WrappedModel, other_parameters: Iterable[Tensor], memory: DeviceMemory) -> None:
    memory.synchronize()
    make_room(other_parameters, memory)  # before the reset, because DDP's new buckets need it
    with torch.inference_mode(False):  # or those buckets could never be trained with
        model.reset()
    memory.empty_cache()


def make_room(parameters: Iterable[Tensor], memory: DeviceMemory) -> None:
    """The part of cleaning up that is safe while collectives are still under way."""
    for parameter in parameters:
        if is_leaf(parameter):
            parameter.grad = None
    _flush_autograd_queue()
    torch.clear_autocast_cache()
    memory.release()


def _flush_autograd_queue() -> None:
    """A failed backward pass leaves tasks, with their tensors, queued on this thread until the next one runs."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        torch.autograd.grad(leaf.view(0), leaf, leaf.detach())


def as_optimizers(optimizer: object) -> list[Optimizer]:
    if optimizer is None:
        return []
    several = isinstance(optimizer, Iterable) and not isinstance(optimizer, str | Tensor | nn.Module)
    optimizers = list(optimizer) if several else [optimizer]  # type: ignore[call-overload]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            given = f"the class {each.__name__}" if isinstance(each, type) else type(each).__name__
            raise InvalidArgumentError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {given}.")
    return optimizers


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]
