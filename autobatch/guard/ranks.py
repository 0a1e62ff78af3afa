"""Finding out whether a step involves the other ranks, by watching which modules it calls and what it issues."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from autobatch.data.micro_batches import Batch
from autobatch.distributed.collectives import Collective, intercepted
from autobatch.distributed.coordinator import ALONE, current_coordinator, has_other_ranks
from autobatch.distributed.ddp import Ddp
from autobatch.distributed.model import live_wrapped_modules, wrappers_of
from autobatch.errors import UnsupportedError
from autobatch.patching import for_this_thread
from autobatch.step.base import Step

logger = logging.getLogger("autobatch")


class StartOver(Exception):
    """The attempt has shown that the step must be set up differently. It never reaches the user."""


class Ranks:
    """Gives a step its coordinator for each batch. A step that needs no other rank runs alone, as in plain torch."""

    def __init__(self, step: Step) -> None:
        self._step, self._wrappers = step, step.model.wrappers
        self._issues_collectives = self._has_warned = False
        self._others: WeakSet[nn.Module] | None = None  # wrapped modules that the step is not known to call
        self._before_next_attempt: Callable[[], None] | None = None
        self.joinable: list[Ddp] = []

    def assign(self) -> None:
        """Call it before each attempt. Collective, if the step is."""
        step, wrappers = self._step, self._wrappers
        if not has_other_ranks():
            return
        if self._before_next_attempt is not None:
            action, self._before_next_attempt = self._before_next_attempt, None
            action()
        step.coordinator = ALONE
        self.joinable = [each for each in wrappers if isinstance(each, Ddp) and each.is_joinable and step.is_training]
        # A reset of DDP must be made on all ranks or on none.
        step.model.wrappers = wrappers if self._is_collective() else []
        if self._is_collective():
            step.model.check_parallelism()
            step.coordinator = current_coordinator()
            step.coordinator.warm_up(step.model)

    def _is_collective(self) -> bool:
        needs_all = any(self._step.is_training or not isinstance(each, Ddp) for each in self._wrappers)
        return (needs_all or self._issues_collectives) and not self.joinable

    def can_retry(self) -> bool:
        """Under `join()`, only if DDP's collectives can be kept out of the attempts."""
        if not self.joinable or (
            self._step.is_atomic and len(self._wrappers) == 1 and self.joinable[0].can_reduce_afterwards()
        ):
            return True
        self._warn("Under join(), only a train_step of one DDP model without hooks or a static graph can be retried.")
        return False

    def around_attempts(self) -> AbstractContextManager[None]:
        return self.joinable[0].reducing_afterwards() if self.joinable else nullcontext()

    def watching(self, batch: Batch, *, is_as_in_plain_torch: bool) -> AbstractContextManager[None]:
        """For one attempt. `is_as_in_plain_torch` says that it is the batch's first, and runs it whole."""
        return self._watching(batch, is_as_in_plain_torch) if has_other_ranks() else nullcontext()

    @contextmanager
    def _watching(self, batch: Batch, is_as_in_plain_torch: bool) -> Iterator[None]:
        if self._others is None:
            self._others = WeakSet(set(live_wrapped_modules()) - set(self._step.model.module.modules()))
        with ExitStack() as stack:
            for module in self._others:
                stack.enter_context(_before_call(module, self._adopt))
            if self._step.coordinator is ALONE:
                stack.enter_context(intercepted(partial(self._issue_alone, batch, is_as_in_plain_torch)))
                for ddp in () if self.joinable else self._wrappers:
                    if isinstance(ddp, Ddp) and ddp.will_broadcast_buffers():
                        stack.enter_context(_before_call(ddp.root, partial(self._start_over, ddp.broadcast_buffers)))
            yield

    def _start_over(self, action: Callable[[], None], _: nn.Module) -> None:
        """What `action` changes must outlast a rollback, so it is done between two attempts."""
        self._before_next_attempt = action
        raise StartOver

    def _adopt(self, module: nn.Module) -> None:
        self._others = WeakSet(set(self._others or ()) - set(module.modules()))
        self._wrappers = [*self._wrappers, *wrappers_of(module)]
        self._step.found_modules.append(module)
        if self._is_collective() and not any(isinstance(each, Ddp) and each.is_joinable for each in self._wrappers):
            self._step.model.wrappers = self._wrappers  # the rollback resets it, as it will on every rank
        raise StartOver

    def _issue_alone(self, batch: Batch, is_as_in_plain_torch: bool, call: Collective) -> Any:
        if call.group.size() == 1:
            return call.issue()
        if call.group.size() == dist.get_world_size() and not (call.is_point_to_point or self.joinable):
            self._issues_collectives = True
            if not any(batch.updates_made):
                raise StartOver
        elif is_as_in_plain_torch:
            self._warn("The step communicates with some of the ranks, so an error after that cannot be retried.")
        if not is_as_in_plain_torch:
            raise UnsupportedError(
                "The step ran out of memory, and cannot be retried or split, because the ranks that it communicates "
                "with would not follow. Communicate outside the step, or use a smaller batch."
            )
        return call.issue()

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(text)


def _before_call(module: nn.Module, action: Callable[[nn.Module], None]) -> AbstractContextManager[object]:
    hook = torch.compiler.disable(for_this_thread(lambda module, _: action(module)))
    return module.register_forward_pre_hook(hook, prepend=True)
