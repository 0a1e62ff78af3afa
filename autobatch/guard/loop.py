"""The one micro-batch loop: run the batch, and after a failure put everything back and run it in smaller pieces."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from autobatch.data.batches import UnsplittableBatchError
from autobatch.data.structure import leaves, name_of
from autobatch.errors import AutobatchError, UpdateInterruptedError
from autobatch.guard.pacing import Pace, Pacer
from autobatch.guard.pieces import Cutter, Piece, Split
from autobatch.guard.sizing import MeasuredSizes
from autobatch.guard.work import Attempt, Call, Work, joined
from autobatch.memory.backends import memory_of
from autobatch.parallel.fence import StoppedByPeer
from autobatch.parallel.model import WrappedModel
from autobatch.parallel.ranks import OneRank, current_ranks
from autobatch.recovery.cleanup import clean_up, make_room
from autobatch.recovery.compilation import CompilationWatch
from autobatch.recovery.failure import Failure
from autobatch.recovery.oom import Cause, cause_of, is_oom
from autobatch.recovery.retry import retry, with_second_try
from autobatch.recovery.rollback import Rollback, StepState
from autobatch.settings import GuardSettings

logger = logging.getLogger("autobatch")
_ALONE = OneRank()


class MicroBatchLoop:
    """What lasts from one batch to the next. Collective, if the model has a parallel wrapper."""

    def __init__(
        self,
        model: WrappedModel,
        work: Work,
        settings: GuardSettings,
        split: Split | None,
        roots: Callable[[], list[object]],
        pacer: Pacer | None = None,
    ) -> None:
        model.check_parallelism()
        self.model, self.work, self.settings = model, work, settings
        self.memory = memory_of(model.device())
        self.state = StepState(model, self.memory.device, roots)
        self.cutter, self.compilation, self.pacer = Cutter(split), CompilationWatch(), pacer or Pacer()
        self.is_first = True
        self.copies_off_device = False
        self._has_split = False
        limit = settings.memory_limit
        self.limit_bytes = None if limit is None else limit.in_bytes(self.memory.total_bytes())
        self.measured: MeasuredSizes | None = None
        if self.limit_bytes is not None and self.memory.device.type == "cpu":
            self.measured = MeasuredSizes(model, work, self.limit_bytes, roots)

    def run(self, call: Call, batch: Any) -> Any:
        if self.limit_bytes is None or self.measured is not None:
            return _BatchRun(self, call, batch).result()
        with self.memory.capped(self.limit_bytes):
            return _BatchRun(self, call, batch).result()

    def initialize(self) -> None:
        """FSDP's set-up allocates, but issues no collective, so this rank can have a second try on its own."""
        with torch.inference_mode(False):
            with_second_try(self.model.initialize, self.memory.release)

    def run_unsplit(self, call: Call, batch: Any) -> bool:
        """Hold the memory that a guarded step would. True if the gradients are left for the caller's own update."""
        is_accumulating = self.work.accumulates
        for _ in range(1 + is_accumulating):  # the second batch of a window runs beside a copy of the gradients
            others = self.work.other_leaves(call, batch, _ALONE)
            rollback = Rollback(self.state, others, off_device=False, runs_backward=self.work.runs_backward)
            with self.compilation:
                self.work.run(Attempt(call, [Piece(batch, self.cutter)], self.memory, _ALONE, is_trial=True))
            self.tidy_if_compiled()
            del rollback
        self.work.finish_trial()
        return is_accumulating

    def tidy_if_compiled(self) -> None:
        """Compiling leaves tensors in reference cycles, which the update and later steps would have to run beside."""
        if self.compilation.has_compiled:
            self.memory.release()

    def smallest_piece(self) -> int:
        return max(self.settings.min_micro_batch_size, 2 if self._normalizes_batches() else 1)

    def _normalizes_batches(self) -> bool:
        norms = (module for module in self.state.modules if isinstance(module, nn.modules.batchnorm._BatchNorm))
        return any(norm.training or norm.running_mean is None for norm in norms)

    def note_split(self, batch: Any) -> None:
        if not self._has_split:
            self._has_split = True
            self.work.on_first_split(batch)
            if self._normalizes_batches():
                logger.warning(
                    "BatchNorm takes its statistics from each piece, so a split batch's result differs from the "
                    "whole batch's. GroupNorm, LayerNorm and BatchNorm in eval mode are not affected."
                )


class _BatchRun:
    """One batch, from its first attempt to its update."""

    def __init__(self, loop: MicroBatchLoop, call: Call, batch: Any) -> None:
        self._loop, self._call, self._whole = loop, call, Piece(batch, loop.cutter)
        self._ranks = current_ranks() if loop.model.wrappers else _ALONE
        self._pending = deque([self._whole])
        self._outputs: list[Any] = []
        self._finished: list[Piece] = []
        self._pace = Pace(loop.pacer, self._whole, loop.smallest_piece)
        self._rollback: Rollback | None = None
        self._has_begun = self._was_reset = False
        self._versions = [
            (path, leaf, leaf._version)
            for path, leaf in leaves(batch)
            if isinstance(leaf, torch.Tensor) and not leaf.is_inference()
        ]

    def result(self) -> Any:
        loop = self._loop
        try:
            self._plan()
            with loop.compilation:
                while self._pending:
                    self._save()
                    retry(self._attempt, when=self._is_recoverable, recover=self._recover)
            loop.tidy_if_compiled()
            if self._pace.is_skipped:
                return None
            self._forget()
            loop.work.finish()
        except BaseException as error:
            self._abandon(error)
            raise
        finally:
            self._forget()
        if loop.is_first and (changed := self._changed_input()):
            logger.warning("The step changes %s in place, so it cannot be retried. Change a copy.", changed)
        loop.is_first = False
        self._pace.succeeded(loop.memory.allocator_retries())
        return self._outputs[0] if len(self._outputs) == 1 else joined(self._outputs, self._finished)

    def _plan(self) -> None:
        loop = self._loop
        if loop.is_first:
            loop.initialize()
            try:
                self._pace.check_splittable()
            except UnsplittableBatchError as error:
                loop.work.doubt(error)
        loop.state.refresh_if_changed()
        most_rows = None
        if loop.measured is not None:
            most_rows, self._was_reset = loop.measured.most_rows(
                self._call, self._whole, loop.smallest_piece(), self._ranks
            )
        self._pace.choose(most_rows)
        if most_rows is not None and self._pace.largest_piece > most_rows:
            self._give_up(f"It is forecast to need more than memory_limit, {loop.limit_bytes} bytes.")

    def _save(self) -> None:
        loop = self._loop
        self._forget()
        others = loop.work.other_leaves(self._call, self._whole.batch, self._ranks)
        runs_backward = loop.work.runs_backward
        if not loop.copies_off_device:
            try:
                self._rollback = Rollback(loop.state, others, off_device=False, runs_backward=runs_backward)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
        self._rollback = self._rollback or Rollback(loop.state, others, off_device=True, runs_backward=runs_backward)

    def _forget(self) -> None:
        if self._rollback is not None:
            self._rollback.close()
        self._rollback, self._has_begun = None, False

    def _attempt(self) -> None:
        loop, ranks, pace, piece = self._loop, self._ranks, self._pace, self._pending[0]
        count, is_skipped, was_reset = ranks.begin(pace.pieces_in(piece), pace.is_skipped, self._was_reset)
        self._has_begun, self._was_reset, is_run = True, False, loop.work.is_atomic or count == 1
        with ranks.fenced(_may_be_too_large):
            if was_reset and ranks.world_size > 1:  # DDP's reducers must be rebuilt on all ranks or on none
                self._restore()
            pieces = [] if is_skipped else pace.cut(piece, count)
            if len(pieces) > 1:
                loop.note_split(piece.batch)
            if pieces and is_run:
                output = loop.work.run(Attempt(self._call, pieces, loop.memory, ranks, loop.is_first, pace.is_tight))
            ranks.commit()
        self._has_begun = False
        self._pending.popleft()
        if is_skipped:
            self._pending.clear()
            pace.skipped()
        elif is_run:
            self._outputs.append(output)
            self._finished.append(piece)
        else:
            self._pending.extendleft(reversed(pieces))

    def _is_recoverable(self, error: BaseException) -> bool:
        if isinstance(error, StoppedByPeer) or is_oom(error):
            return True
        # If the smallest piece raises such an error too, it was not for lack of memory.
        return cause_of(error) is Cause.MAYBE_MEMORY and self._pace.smaller_size(self._pending[0]) is not None

    def _recover(self, failure: Failure) -> None:
        loop = self._loop
        gradients = self._rollback.leaves() if self._rollback else []
        self._ranks.settle(loop.memory.device, loop.model.process_groups(), lambda: make_room(gradients, loop.memory))
        self._restore()
        self._has_begun = False
        if changed := self._changed_input():
            raise AutobatchError(
                f"The step ran out of memory after changing {changed} in place, so the batch cannot be redone. "
                f"Change a copy instead. The error was: {failure.message}"
            )
        if failure.cause is Cause.OTHER:
            self._pace.peer_failed()
        elif self._pace.failed(self._pending[0], failure, loop.compilation):
            loop.compilation.has_compiled = False
        elif self._rollback is not None and self._rollback.holds_gradients_on_device:
            logger.warning("Moving the copy of earlier gradients off the device to make room. Steps will be slower.")
            loop.copies_off_device = True
            self._save()
        else:
            self._give_up(f"It raised: {failure.message}")

    def _give_up(self, reason: str) -> None:
        error = self._pace.unfit(reason, str(self._loop.memory.device))
        if self._loop.settings.on_unfit == "raise":
            raise error
        logger.warning("Skipping this batch. %s", str(error).partition("\n")[0])

    def _restore(self) -> None:
        def restore() -> None:
            if self._rollback is not None:
                clean_up(self._loop.model, self._rollback.leaves(), self._loop.memory)
                self._rollback.restore()

        with_second_try(restore, self._loop.memory.release)

    def _abandon(self, error: BaseException) -> None:
        loop = self._loop
        self._pace.forget_failures()
        self._ranks.abandon(error, loop.memory.device, loop.model.process_groups())
        with suppress(Exception):  # the device may be lost, and the error that says so must show
            if self._has_begun:
                self._restore()
            elif isinstance(error, UpdateInterruptedError):
                clean_up(loop.model, loop.state.parameters(), loop.memory)
                for scaler in loop.state.scalers:
                    getattr(scaler, "_per_optimizer_states", {}).clear()
            elif self._ranks.world_size > 1:  # some rank has reset its model, so all must before they can go on
                self._save()
                self._restore()

    def _changed_input(self) -> str | None:
        return next((name_of(path) for path, tensor, version in self._versions if tensor._version != version), None)


def _may_be_too_large(error: BaseException) -> bool:
    return isinstance(error, StoppedByPeer) or is_oom(error) or cause_of(error) is Cause.MAYBE_MEMORY
