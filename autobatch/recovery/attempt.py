"""One attempt: run some work on every rank, and after a failure on any of them put everything back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from autobatch.distributed.abort import StoppedByPeer
from autobatch.distributed.coordinator import Coordinator
from autobatch.recovery.cleanup import clean_up, make_room
from autobatch.recovery.failure import Failure, clear_frames
from autobatch.recovery.oom import Cause, cause_of, is_oom
from autobatch.state.modes import save_modes
from autobatch.state.saved import SavedState

Result = TypeVar("Result")


def run_attempt(
    work: Callable[[], Result],
    state: SavedState,
    coordinator: Coordinator,
    is_recoverable: Callable[[BaseException], bool],
) -> Result | Failure:
    """The result of `work`, or the `Failure` if it raised an error that `is_recoverable` accepts. Collective.

    After any error, here or on another rank, the model is reset and `state` is restored. Other errors are then raised.
    """

    def may_retry(error: BaseException) -> bool:
        return isinstance(error, StoppedByPeer) or is_recoverable(error)

    restore_modes = save_modes(state.model.device)
    try:
        try:
            with coordinator.attempt(may_retry, lambda error: cause_of(error) is Cause.DEVICE_LOST):
                return work()
        except BaseException as error:
            restore_modes()
            if not may_retry(error):
                raise
            failure = Failure.of(error)
            clear_frames(error)
        # Outside the handler, because the error's frames hold the failed step's tensors.
        coordinator.abort(
            state.model, lambda: make_room(state.parameters(), state.model.memory, state.generation_to_collect())
        )
    except BaseException as error:
        try:
            coordinator.abandon(error, state.model)
        finally:
            with suppress(Exception):  # the device may be lost, and the error that says so must show
                roll_back(state)
        raise
    roll_back(state)
    if failure.cause is Cause.OTHER and coordinator.may_have_used_zeros:  # if it is real, the retry raises it again
        return replace(failure, is_own=False)
    return failure


def roll_back(state: SavedState, generation: int | None = None) -> None:
    """Reset the model, free what the failed step left, and restore the state."""

    def reset_and_restore() -> None:
        clean_up(state.model, state.parameters(), state.generation_to_collect() if generation is None else generation)
        state.restore()

    retry_once(reset_and_restore, state.model.memory.release)


def retry_once(action: Callable[[], Result], make_room: Callable[[], object]) -> Result:
    """For work that issues no collective, can be repeated, and has no smaller form."""
    try:
        return action()
    except (RuntimeError, MemoryError) as error:
        if not is_oom(error):
            raise
        clear_frames(error)
    make_room()
    return action()
