"""The optimizer's update, which cannot be run twice, and what can be done safely before it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autobatch.distributed.clipping import clip_gradients
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError, UpdateInterruptedError
from autobatch.memory.storages import local_bytes
from autobatch.recovery.oom import may_be_oom, message_of
from autobatch.settings import Keywords
from autobatch.state.optimizers import needs_closure, parameters_of, plain_optimizer, state_copies


class Update:
    """Scaling the loss, clipping, stepping the optimizers and clearing the gradients."""

    def __init__(
        self, model: WrappedModel, optimizers: list[Optimizer], scaler: Any, clip_grad_norm: float | None
    ) -> None:
        self.optimizers, self.model = optimizers, model
        self._max_norm = Keywords.checked(clip_grad_norm=clip_grad_norm).clip_grad_norm
        if clip_grad_norm is not None and not optimizers:
            raise InvalidArgumentError("clip_grad_norm needs an optimizer. Without one, clip before your own update.")
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise InvalidArgumentError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}.")
        for optimizer in map(plain_optimizer, optimizers):
            if needs_closure(optimizer):
                raise InvalidArgumentError(f"{type(optimizer).__name__} needs a closure. Use autobatch.custom_step.")
        # An optimizer from Accelerate brings its scaler, and steps it too.
        brought = next((vars(each)["scaler"] for each in optimizers if vars(each).get("scaler") is not None), None)
        self.scaler: Any = brought or scaler
        self._steps_scaler = brought is None and scaler is not None
        self._accumulation = next(filter(None, (vars(each).get("gradient_state") for each in optimizers)), None)
        self._window = self._accumulation or _accelerates_state(model, self.scaler)
        self._routine_bytes: int | None = None
        self._is_first = True

    def scale(self, loss: Tensor) -> Tensor:
        """Apply the gradient scaler, and Accelerate's divisor for gradient accumulation."""
        if self._window and (window := self._window.num_steps) > 1:
            loss = loss / window
        return loss if self.scaler is None else self.scaler.scale(loss)

    def prepare(self) -> None:
        """Unscale and clip. A failure here can still be undone."""
        if not self._is_due():
            return
        if self.scaler is not None and self._max_norm is not None:
            for optimizer in self.optimizers:
                self.scaler.unscale_(plain_optimizer(optimizer))
        if self._max_norm is not None:
            clip_gradients(self.model, parameters_of(self.optimizers), self._max_norm)
        if self._is_first:
            self.model.memory.empty_cache()  # or new state would land in the activations' cached blocks, and pin them

    def check_room(self, *, is_memory_tight: bool) -> None:
        """Take the update's memory for a moment, so that a shortage shows while the step can still be undone."""
        memory, is_routine = self.model.memory, not (self._is_first or is_memory_tight)
        # A GPU's cache still holds what the last update used, and no other process can take that.
        if (is_routine and memory.fragments) or not self._is_due():
            return
        if not is_routine or self._routine_bytes is None:
            sizes = [nbytes for optimizer in self.optimizers for nbytes in _least_needed(optimizer, memory.device)]
            self._routine_bytes = sum(sizes) if is_routine else None
        else:
            sizes = [self._routine_bytes]
        _ = [torch.UntypedStorage(nbytes, device=memory.device) for nbytes in sizes]

    def apply(self) -> None:
        try:
            self.step()
        except Exception as error:
            raise_if_interrupted(error, self.optimizers)
            raise
        if self._is_due():
            self.note_made()

    def note_made(self) -> None:
        """A gradient scaler may have skipped it, and then the next one is the first that makes the state."""
        if self._is_first:
            plain = list(map(plain_optimizer, self.optimizers))
            keeps_state = any(state_copies(each, group) for each in plain for group in each.param_groups)
            self._is_first = keeps_state and not any(each.state for each in plain)

    def step(self) -> None:
        if not self.optimizers:
            return
        for optimizer in self.optimizers:
            self.scaler.step(optimizer) if self._steps_scaler else optimizer.step()
        if self._steps_scaler:
            self.scaler.update()
        for optimizer in self.optimizers:
            _clear_gradients(optimizer)
        torch.clear_autocast_cache()  # under the caller's own autocast, casts of the old weights would live on

    def _is_due(self) -> bool:
        """False inside `accelerator.accumulate`, until its last batch."""
        return bool(self._accumulation.sync_gradients if self._accumulation else self.optimizers)


def _accelerates_state(model: WrappedModel, scaler: Any) -> Any:
    """For a model from Accelerate's `prepare`: what holds its number of gradient accumulation steps."""
    if not any(vars(module).get("_is_accelerate_prepared") for module in model.module.modules()):
        return None
    states = sys.modules["accelerate.state"]
    if scaler is None and model.device.type != "cpu" and states.AcceleratorState().mixed_precision == "fp16":
        raise InvalidArgumentError(
            "Accelerate scales this model's loss. Pass its optimizer, or scaler=accelerator.scaler."
        )
    return states.GradientState()


def _clear_gradients(optimizer: Optimizer) -> None:
    """Torch's own `zero_grad` does just this, but spends as long on its wrappers as the guard does on a step."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def raise_if_interrupted(error: BaseException, optimizers: list[Optimizer]) -> None:
    if not may_be_oom(error):
        return
    for optimizer in map(plain_optimizer, optimizers):  # a fused step would use this stale scale next time
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)
    raise UpdateInterruptedError(
        "Memory ran out inside the optimizer's update, which may be half applied: reload the last checkpoint. A "
        f"smaller batch would not help, but fused=True or foreach=False needs less. The error was: {message_of(error)}"
    ) from error


def _least_needed(optimizer: Optimizer, device: torch.device) -> Iterator[int]:
    """Blocks that the update will certainly hold at once. Asking for more could refuse an update that fits."""
    optimizer = plain_optimizer(optimizer)
    temporaries: list[int] = []
    for group in optimizer.param_groups:
        updated = [p for p in group["params"] if p.grad is not None and p.device == device and not p.grad.is_sparse]
        sizes = [p.nbytes if type(p) is torch.nn.Parameter else local_bytes([p]) for p in updated]
        if copies := state_copies(optimizer, group):
            for parameter, nbytes in zip(updated, sizes, strict=True):
                if not optimizer.state.get(parameter):
                    yield from [nbytes] * copies
        if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and sizes and not group.get("fused"):
            is_foreach = group["foreach"] if group["foreach"] is not None else device.type in ("cuda", "xpu")
            is_uniform = is_foreach and len({parameter.dtype for parameter in updated}) == 1
            # The square roots of all second moments, or of one along with its quotient and the last parameter's.
            each = max(([nbytes, nbytes, last] for last, nbytes in zip([0, *sizes], sizes, strict=False)), key=sum)
            temporaries = max(temporaries, sizes if is_uniform else [max(sizes)] if is_foreach else each, key=sum)
    yield from temporaries
