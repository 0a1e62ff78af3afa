"""The step of `custom_step`: a function that runs its own backward passes and updates."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import tensors_in
from autobatch.distributed.model import WrappedModel
from autobatch.patching import patched
from autobatch.state.optimizers import optimizers_named_by, plain_optimizer
from autobatch.state.saved import SavedState
from autobatch.step.autograd import on_backward, zero_backward_from
from autobatch.step.base import Step, current_trial, detached
from autobatch.step.update import raise_if_interrupted
from autobatch.torch_internals import nodes_made

_ACCELERATES_STEP = "_optimizer_original_step_method"


class CustomStep(Step):
    """A step that makes its own updates, so that each micro-batch is a step of its own."""

    is_atomic = False
    may_change_weights = True

    def __init__(self, model: WrappedModel, function: Callable[..., Any], optimizers: list[Optimizer]) -> None:
        super().__init__(model, function)
        optimizers = optimizers + optimizers_named_by(function)
        self.optimizers = list({id(each): each for each in map(plain_optimizer, optimizers)}.values())
        self._scaled = list(dict.fromkeys(each for each in optimizers if _ACCELERATES_STEP in vars(each)))
        self.state: SavedState | None = None  # of the attempt
        self._nodes_at_update: dict[Optimizer, int] = {}  # how many autograd had made, in this call

    def recording_updates(self, state: SavedState) -> AbstractContextManager[object]:
        return patched(self, "state", state)

    def forward(self, batch: Batch) -> Any:
        batch.updates_made = batch.updates_made or (0,) * len(self.optimizers)
        self._nodes_at_update = {}
        with ExitStack() as stack:
            for index, optimizer in enumerate(self.optimizers):
                stack.enter_context(patched(optimizer, "step", _Updates(self, index, batch).as_method()))
            for wrapper in self._scaled:
                stack.enter_context(_with_present_step(wrapper))
            if batch.is_padding:
                stack.enter_context(on_backward(lambda given: zero_backward_from(tensors_in(given["tensors"]))))
            return detached(super().forward(batch))

    def begin_update(self, optimizer: Optimizer) -> None:
        if current_trial.get() is None:
            self.coordinator.check()  # the gradient may hold a placeholder's zeros, if another rank has failed
        self.early_optimizers.update(each for each, nodes in self._nodes_at_update.items() if nodes < nodes_made())
        self._nodes_at_update[optimizer] = nodes_made()
        if self.state is not None:
            self.state.begin_update(optimizer)


@contextmanager
def _with_present_step(wrapper: Any) -> Iterator[None]:
    """With a gradient scaler, Accelerate's optimizer calls the `step` that it saved when it was made."""
    step = wrapper.optimizer.step
    noting = sys.modules["accelerate.optimizer"].patch_optimizer_step(wrapper, step)
    with patched(wrapper, _ACCELERATES_STEP, step), patched(wrapper, "_optimizer_patched_step_method", noting):
        yield


class _Updates:
    """Stands in for one optimizer's `step`, and skips the updates that these rows have already caused."""

    def __init__(self, owner: CustomStep, index: int, batch: Batch) -> None:
        self._owner, self._optimizer, self._index, self._batch = owner, owner.optimizers[index], index, batch
        self._calls = 0
        self._has_begun = False

    def as_method(self) -> MethodType:
        """A scheduler that the function creates takes the optimizer's `step` apart, as only a method allows."""
        real_step = self._optimizer.step

        @functools.wraps(getattr(real_step, "__func__", real_step))
        def step(_: Optimizer, /, *args: Any, **options: Any) -> Any:
            return self.step(real_step, *args, **options)

        return MethodType(step, self._optimizer)

    def step(self, real_step: Callable[..., Any], closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        self._calls += 1
        made = self._batch.updates_made
        if self._calls <= made[self._index]:
            return closure() if closure else None
        self._has_begun = False
        try:
            with patched(self._owner, "is_updating", True):
                if closure is None:
                    self._begin()
                    result = real_step(**options)
                else:
                    result = real_step(functools.partial(self._evaluate, closure), **options)
        except Exception as error:
            if self._has_begun:
                raise_if_interrupted(error, [self._optimizer])
            raise
        if self._owner.state is not None:
            self._owner.state.end_update(self._optimizer)
        # `made` is from before the update. So an optimizer inside this one, which is skipped with it, is not counted.
        self._batch.updates_made = (*made[: self._index], self._calls, *made[self._index + 1 :])
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """An optimizer changes nothing until its closure has returned once."""
        loss = closure()
        self._begin()
        return loss

    def _begin(self) -> None:
        self._owner.begin_update(self._optimizer)
        self._has_begun = True
