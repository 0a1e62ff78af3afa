"""From each rank's own answer to one size for all, confirmed with real collectives."""

from __future__ import annotations

import torch
import torch.distributed as dist

from autobatch.parallel.fence import StoppedByPeer
from autobatch.parallel.model import WrappedModel
from autobatch.parallel.ranks import OneRank
from autobatch.recovery.cleanup import make_room
from autobatch.recovery.failure import Failure
from autobatch.recovery.oom import Cause
from autobatch.recovery.retry import retry
from autobatch.search.controller import Request
from autobatch.search.descent import Descent

_FIRST_RETREAT = 0.03


def warm_up(model: WrappedModel, device: torch.device) -> None:
    """NCCL takes its buffers at a group's first use, outside torch's allocator, and cannot recover if that fails."""
    if device.type != "cpu":
        for group in model.process_groups():
            dist.all_reduce(torch.zeros(1, device=device), group=group)


class Agreement:
    """Collective. Local trials leave out the back end's own buffers, so the smallest answer is run once more."""

    def __init__(self, descent: Descent, ranks: OneRank, own_batch_size: int) -> None:
        self._descent, self._ranks, self._retreat = descent, ranks, _FIRST_RETREAT
        (smallest,) = ranks.largest(-(own_batch_size * ranks.world_size + ranks.rank))
        self.batch_size, self.tightest_rank = divmod(-smallest, ranks.world_size)

    def confirm(self) -> int:
        """The size for every rank, or 0."""
        retry(self._try_together, when=self._is_recoverable, recover=self._go_lower)
        return self.batch_size

    def _try_together(self) -> None:
        if not self.batch_size:
            return
        self._ranks.begin()
        with self._ranks.fenced(self._is_recoverable):
            self._descent.try_size(Request(self.batch_size))
            self._ranks.commit()
        self._descent.runner.rewind(after_failure=False)
        self._descent.log_trial(fits=True)

    def _is_recoverable(self, error: BaseException) -> bool:
        return isinstance(error, StoppedByPeer) or self._descent.may_be_too_large(error)

    def _go_lower(self, failure: Failure) -> None:
        runner, settings = self._descent.runner, self._descent.settings
        self._ranks.settle(
            runner.memory.device,
            runner.model.process_groups(),
            lambda: make_room(runner.snapshot.parameters(), runner.memory),
        )
        runner.rewind(after_failure=True)
        is_own = failure.cause is not Cause.OTHER
        self._descent.log_trial(fits=False, error=failure.message if is_own else "Another rank ran out of memory.")
        (self.tightest_rank,) = self._ranks.largest(self._ranks.rank if is_own else -1)
        lower = settings.round_down(min(self.batch_size * (1 - self._retreat), self.batch_size - 1))
        smallest = settings.smallest_batch_size
        self.batch_size = max(lower, smallest) if self.batch_size > smallest else 0
        self._retreat = min(2 * self._retreat, 0.5)
