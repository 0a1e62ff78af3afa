"""The work of `custom_step`: the user's own backward passes and updates, on one piece at a time."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer

from autobatch.data.structure import tensors_in
from autobatch.guard.pieces import Piece
from autobatch.guard.update import raise_if_interrupted
from autobatch.guard.work import Attempt, Work, detached
from autobatch.parallel.ranks import OneRank
from autobatch.recovery.backward import on_backward
from autobatch.recovery.graphs import silence
from autobatch.recovery.optimizers import plain_optimizer

logger = logging.getLogger("autobatch")


class CustomWork(Work):
    is_atomic = False

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = list({id(each): each for each in map(plain_optimizer, optimizers)}.values())

    def run(self, attempt: Attempt) -> Any:
        (piece,) = attempt.pieces
        piece.updates_made = piece.updates_made or (0,) * len(self.optimizers)
        with ExitStack() as stack:
            for index, optimizer in enumerate(self.optimizers):
                stack.enter_context(_watched(optimizer, _Updates(optimizer, index, piece, attempt.ranks)))
            if piece.is_padding:
                stack.enter_context(on_backward(lambda tensors: silence(tensors_in(tensors))))
            return detached(attempt.call(piece.batch))

    def on_first_split(self, batch: Any) -> None:
        logger.warning(
            "custom_step now runs on pieces of the batch, so there are more updates, each from fewer samples. "
            "train_step would keep the whole batch's update."
        )


class _Updates:
    """Stands in for one optimizer's `step`, and passes over the updates that these rows have already caused."""

    def __init__(self, optimizer: Optimizer, index: int, piece: Piece, ranks: OneRank) -> None:
        self._optimizer, self._index, self._piece, self._ranks = optimizer, index, piece, ranks
        self._calls = 0
        self._has_begun = False

    def step(self, real_step: Callable[..., Any], closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        self._calls += 1
        made = self._piece.updates_made
        if self._calls <= made[self._index]:
            return closure() if closure else None
        self._has_begun = False
        try:
            if closure is None:
                self._begin()
                result = real_step(**options)
            else:
                result = real_step(functools.partial(self._evaluate, closure), **options)
        except Exception as error:
            if self._has_begun:
                raise_if_interrupted(error, [self._optimizer])
            raise
        self._piece.updates_made = (*made[: self._index], self._calls, *made[self._index + 1 :])
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """An optimizer changes nothing until its closure has returned once."""
        loss = closure()
        self._begin()
        return loss

    def _begin(self) -> None:
        self._ranks.commit(is_last=False)  # the gradient may hold a dummy's zeros, if another rank has failed
        self._has_begun = True


@contextmanager
def _watched(optimizer: Optimizer, updates: _Updates) -> Iterator[None]:
    own = vars(optimizer).get("step")  # a scheduler puts one there
    real_step = optimizer.step
    vars(optimizer)["step"] = functools.wraps(real_step)(functools.partial(updates.step, real_step))
    try:
        yield
    finally:
        if own is None:
            del vars(optimizer)["step"]
        else:
            vars(optimizer)["step"] = own
