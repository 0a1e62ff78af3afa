"""Making a model ready for its next step after one has failed."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.distributed.model import WrappedModel
from autobatch.memory.device import DeviceMemory
from autobatch.memory.storages import clear_gradients
from autobatch.state.optimizers import as_optimizers, parameters_of


def reshard_and_cleanup(model: nn.Module, optimizer: Optimizer | Iterable[Optimizer] | None = None) -> None:
    """After a failed step, shard every FSDP parameter again and free gradients and gathered copies.

    Call it on every rank, after leaving the `except` block: until then the error holds the step's activations.
    It discards accumulated gradients, and leaves weights and optimizer state alone. It is harmless on a healthy or
    unwrapped model, and when repeated.
    """
    optimizers = as_optimizers(optimizer)
    wrapped = WrappedModel(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        wrapped.device = torch.device("cpu")
    clean_up(wrapped, parameters_of(optimizers))


def clean_up(model: WrappedModel, other_parameters: Iterable[Tensor], generation: int = 2) -> None:
    model.memory.synchronize()
    make_room(other_parameters, model.memory, generation)  # before the reset, because DDP's new buckets need it
    with torch.inference_mode(False):  # or those buckets could never be trained with
        model.reset()
    model.memory.empty_cache()


def make_room(parameters: Iterable[Tensor], memory: DeviceMemory, generation: int = 2) -> None:
    """The part of cleaning up that is safe while collectives are still under way."""
    clear_gradients(parameters)
    for device in {torch.device("cpu"), memory.device}:
        _flush_autograd_queue(device)
    torch.clear_autocast_cache()
    memory.release(generation)


def _flush_autograd_queue(device: torch.device) -> None:
    """A failed backward pass leaves tasks, with their tensors, queued for the device until the next one runs."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty(0, device=device, requires_grad=True)
        torch.autograd.grad(leaf.view(0), leaf, leaf.detach())
