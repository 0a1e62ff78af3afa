"""The `Step` that the search, the guard and the integrations all run, and its simplest kind: inference."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import map_leaves, with_own_containers
from autobatch.distributed.coordinator import ALONE, Coordinator
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError
from autobatch.state.saved import SavedState
from autobatch.step.autograd import zero_backward_from
from autobatch.step.weights import Weight, check_weight, shares_by
from autobatch.torch_internals import clear_parametrization_cache


@dataclass
class TrialRun:
    """A step that is only measured or analysed, and then undone. A guarded step inside it does not recover."""

    has_left_gradients: bool = False
    is_analysis: bool = False


current_trial: ContextVar[TrialRun | None] = ContextVar("current_trial", default=None)


def leave_gradients() -> None:
    """Tell the trial, if there is one, that the update is still to be made."""
    if (trial := current_trial.get()) is not None:
        trial.has_left_gradients = True


def runs_later(function: object) -> bool:
    """Whether calling it only makes a generator or a coroutine, and runs none of its code."""
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(is_kind(function) for is_kind in kinds)


class Step:
    """The user's function of a batch, in the order in which it runs.

    `forward_backward` and `prepare_update` can be undone and run again, on a batch or its micro-batches. `update`
    cannot. This base class only calls the function; subclasses say what the loss and the update are.
    """

    is_atomic = True  # whether a failure undoes every micro-batch; if not, each stands once it has run
    is_training = True
    accumulates = False  # whether gradients are left for a later update
    may_change_weights = False  # whether those that it trains are watched for changes by hand, as frozen ones are
    may_group_by_length = False  # whether its micro-batches may be reordered and trimmed, if that changes nothing
    is_updating = False  # whether it is inside an update of its own that a retry could skip
    grad_enabled: bool | None = None  # None keeps the caller's mode

    def __init__(self, model: WrappedModel, function: Callable[..., Any], weight: Weight | None = None) -> None:
        self.model, self.function, self.weight = model, function, check_weight(weight)
        self.owner: object = None  # the instance, if the function is a decorated method
        self.join: Callable[[list[Any]], Any] | None = None  # the user's own way to join outputs
        self.pad_value: float | None = None
        self.optimizers: list[Optimizer] = []
        self.early_optimizers: set[Optimizer] = set()  # those after whose update it was seen to train on
        self.coordinator: Coordinator = ALONE  # of the batch that is being run
        self.found_modules: list[torch.nn.Module] = []  # wrapped ones that it was seen to call, beside the model
        self.in_place_blocks: set[torch.nn.Module] = set()  # those that were seen to change their input in place

    def roots(self) -> list[object]:
        """The objects from which all that the step changes can be reached."""
        return [self.function, *self.optimizers]

    def forward_backward(self, batch: Batch, share: float = 1.0) -> Any:
        """Back-propagate this share of the batch's loss, if there is one. Returns the output."""
        with self.grad_mode():
            output, loss = self.forward_and_loss(batch)
            self.backward_share(loss, share)
        return output

    def grad_mode(self) -> AbstractContextManager[object]:
        is_set = self.grad_enabled in (None, torch.is_grad_enabled())
        return nullcontext() if is_set else torch.set_grad_enabled(bool(self.grad_enabled))

    def frugal(self) -> AbstractContextManager[object]:
        """Settings of the step's own that save memory and change no result, for when the whole batch does not fit."""
        return nullcontext()

    def recording_updates(self, state: SavedState) -> AbstractContextManager[object]:
        """Tell `state` of the updates that the function makes itself."""
        return nullcontext()

    def begin_update(self, optimizer: Optimizer) -> None:
        """Called before the function updates with one of `optimizers`."""

    def forward_and_loss(self, batch: Batch) -> tuple[Any, Tensor | None]:
        """Where there is a loss, the output is detached, because extras may hold what backward would free."""
        loss = self.loss_of(output := self.forward(batch))
        return output if loss is None else detached(output), loss

    def backward_share(self, loss: Tensor | None, share: float) -> None:
        if loss is not None:
            if not share:
                zero_backward_from([loss])
            self.backward(loss if share in (0, 1) else loss * share)

    def forward(self, batch: Batch) -> Any:
        if self.is_training:  # an earlier attempt's or micro-batch's backward pass has freed their graphs
            clear_parametrization_cache()
        # The function gets containers of its own, because if it pops the labels a retry must still find them.
        data = with_own_containers(batch.data)
        if batch.keyword is not None:
            return self.function(**{batch.keyword: data}, **batch.kwargs)
        return self.function(data, *batch.args, **batch.kwargs)

    def loss_of(self, output: Any) -> Tensor | None:
        return None

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @property
    def has_weight(self) -> bool:
        return self.weight is not None

    def shares(self, micro_batches: list[Batch]) -> list[float] | None:
        """How much each micro-batch's loss counts, if the user has said."""
        return None if self.weight is None else shares_by(self.weight, micro_batches)

    def prepare_update(self, *, is_memory_tight: bool = False) -> None:
        """Do all of the update that can still be undone."""

    def update(self) -> None:
        """Called once every rank's attempt has passed."""

    def run_trial(self, batch: Batch) -> None:
        """A whole step, with no recovery."""
        self.forward_backward(batch)
        self.prepare_update()
        self.update()

    def begin_trial(self) -> None:
        """Set up what the first step needs. The search undoes it afterwards."""

    def inputs_with_gradients(self, batch: Batch) -> list[Tensor]:
        """The inputs that `backward` reaches."""
        return []


class InferStep(Step):
    """The step of `infer_step`: a function that returns outputs, with gradients off."""

    is_training = False
    grad_enabled: bool | None = False

    def __init__(
        self, model: WrappedModel, function: Callable[..., Any], weight: Weight | None, join: Any, pad_value: Any
    ) -> None:
        super().__init__(model, function, weight)
        if join is not None and not callable(join):
            raise InvalidArgumentError(f"join must be a function of the micro-batches' outputs, not {join!r}.")
        if not isinstance(pad_value, int | float | None):
            raise InvalidArgumentError(f"pad_value must be a number, not {pad_value!r}.")
        self.join, self.pad_value = join, _pad_token_of(model.module) if pad_value is None else pad_value


def _pad_token_of(model: torch.nn.Module) -> int | None:
    """What `generate` pads finished sequences with: the pad token, or else the first that ends a sequence."""
    config = next(filter(None, (vars(module).get("generation_config") for module in model.modules())), None)
    tokens = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    token = next((each for each in tokens if each is not None), None)
    return token[0] if isinstance(token, list) else token


def detached(output: Any) -> Any:
    if type(output) is Tensor:
        return output.detach()
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, output)
