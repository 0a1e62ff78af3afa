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
from autobatch.search.trial import Measurement

_FIRST_RETREAT = 0.03
_WORTH_A_TRIAL = 1.04


def warm_up(model: WrappedModel, device: torch.device) -> None:
    """NCCL takes its buffers at a group's first use, outside torch's allocator, and cannot recover if that fails."""
    if device.type != "cpu":
        for group in model.process_groups():
            dist.all_reduce(torch.zeros(1, device=device), group=group)


class Together:
    """Trials that all ranks run at once. Every method is collective."""

    def __init__(self, descent: Descent, ranks: OneRank) -> None:
        self._descent, self.ranks = descent, ranks
        self.tightest_rank: int | None = None

    def agree(self, own_batch_size: int) -> int:
        """The size for every rank, or 0. Local trials leave out the back end's buffers, so it is run once more."""
        ranks, settings = self.ranks, self._descent.settings
        (smallest,) = ranks.largest(-(own_batch_size * ranks.world_size + ranks.rank))
        batch_size, self.tightest_rank = divmod(-smallest, ranks.world_size)
        too_large, retreat = batch_size, _FIRST_RETREAT
        while batch_size and not self.lasts(batch_size):
            lower = max(settings.round_down(batch_size * (1 - retreat)), settings.smallest_batch_size)
            too_large, batch_size, retreat = batch_size, lower if lower < batch_size else 0, min(2 * retreat, 0.5)
        return batch_size and self._bisect(batch_size, too_large)  # a long retreat overshoots

    def _bisect(self, passed: int, too_large: int) -> int:
        while (middle := self._descent.settings.round_down((passed + too_large) / 2)) > passed * _WORTH_A_TRIAL:
            passed, too_large = (middle, too_large) if self.lasts(middle) else (passed, middle)
        return passed

    def lasts(self, batch_size: int) -> bool:
        """Whether the size fits, and if any rank compiled it, fits again."""
        if not self.fits(batch_size):
            return False
        descent = self._descent
        return not self.ranks.largest(descent.needs_repeat())[0] or self._passes(descent.measurements[-1].repeat())

    def fits(self, batch_size: int, *, timed_steps: int = 0) -> bool:
        return self._passes(Measurement(Request(batch_size), timed_steps=timed_steps, on_any_rank=self._on_any_rank))

    def _passes(self, measurement: Measurement) -> bool:
        failures: list[Failure] = []

        def attempt() -> None:
            if not failures:
                self.ranks.begin()
                with self.ranks.fenced(self._is_recoverable):
                    self._descent.measure(measurement)
                    self.ranks.commit()

        retry(attempt, when=self._is_recoverable, recover=failures.append)
        if failures:
            self._recover(failures[0])
        else:
            self._descent.runner.rewind(after_failure=False)
            self._descent.log_trial(fits=True)
        return not failures

    def _on_any_rank(self, holds: bool) -> bool:
        return bool(self.ranks.commit(holds, is_last=False)[0])

    def _is_recoverable(self, error: BaseException) -> bool:
        return isinstance(error, StoppedByPeer) or self._descent.may_be_too_large(error)

    def _recover(self, failure: Failure) -> None:
        runner, is_own = self._descent.runner, failure.cause is not Cause.OTHER
        self.ranks.settle(
            runner.memory.device,
            runner.model.process_groups(),
            lambda: make_room(runner.snapshot.parameters(), runner.memory),
        )
        runner.rewind(after_failure=True)
        self._descent.log_trial(fits=False, error=failure.message if is_own else "Another rank ran out of memory.")
        if self.ranks.world_size > 1:
            (self.tightest_rank,) = self.ranks.largest(self.ranks.rank if is_own else -1)
