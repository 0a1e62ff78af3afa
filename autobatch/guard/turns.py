"""Letting threads take turns at a model.

A recovery replaces the model's `forward`, adds hooks and puts state back, all of which another thread's call would see.
"""

from __future__ import annotations

import logging
import os
import threading
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from autobatch.step.base import Step

logger = logging.getLogger("autobatch")
_PATIENCE_SECONDS = 60


@dataclass
class _Queue:
    """A model's lock, and who took it last."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    turns: int = 0
    caller_id: int = 0


_queues: WeakKeyDictionary[object, dict[object, _Queue]] = WeakKeyDictionary()


class Turn:
    """Inside it, no other thread runs a step of the same kind, training or inference, on the same model."""

    def __init__(self, step: Step, caller: object) -> None:
        # The kinds are apart because a training step may wait for threads that generate its samples.
        # A forked process has its own locks, since it lacks the threads that would release its parent's.
        queues, key = _queues.setdefault(step.model.module, {}), (step.is_training, os.getpid())
        self._queue = queues.get(key) or queues.setdefault(key, _Queue())
        self._caller_id, self._has_lock = id(caller), False

    def __enter__(self) -> None:
        queue = self._queue
        while True:
            turns = queue.turns
            if queue.lock.acquire(timeout=_PATIENCE_SECONDS):
                queue.turns, queue.caller_id, self._has_lock = queue.turns + 1, self._caller_id, True
                return
            if queue.turns == turns and queue.caller_id != self._caller_id:
                logger.warning(
                    "One call of another decorated step has held this model for %.0f s, and may be waiting for this "
                    "thread. This call goes on beside it, so if either runs out of memory, the results may be wrong. "
                    "Give each a copy of the model, or remove the outer decorator.",
                    _PATIENCE_SECONDS,
                )
                return

    def __exit__(self, *_: object) -> None:
        if self._has_lock:
            self._queue.lock.release()
