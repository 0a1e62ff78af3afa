"""The retry loop that the search and the guard share."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception

from autobatch.recovery.failure import Failure, let_go
from autobatch.recovery.oom import is_oom

Result = TypeVar("Result")


def retry(
    attempt: Callable[[], Result], *, when: Callable[[BaseException], bool], recover: Callable[[Failure], None]
) -> Result:
    """Run `attempt` until it returns, calling `recover` after each error that `when` accepts.

    `recover` runs once the error is gone, since its frames hold the failed step's tensors. It raises to give up.
    """
    try:
        return attempt()  # tenacity's bookkeeping would cost a healthy step more than all the rest of its guard
    except BaseException as error:
        if not when(error):
            raise
        failure = _taken_from(error)
    return _after_failure([failure], attempt, when, recover)


def _taken_from(error: BaseException) -> Failure:
    failure = Failure.of(error)
    let_go(error)
    return failure


def _after_failure(
    failures: list[Failure],
    attempt: Callable[[], Result],
    when: Callable[[BaseException], bool],
    recover: Callable[[Failure], None],
) -> Result:
    # tenacity's state is a reference cycle. Given these directly, it would hold the batch until the next collection.
    hooks = SimpleNamespace(attempt=attempt, when=when, recover=recover)

    def note_failure(state: RetryCallState) -> None:
        if state.outcome is not None and (error := state.outcome.exception()) is not None:
            failures.append(_taken_from(error))

    retrying = Retrying(
        retry=retry_if_exception(lambda error: hooks.when(error)),
        after=note_failure,
        before=lambda _: hooks.recover(failures.pop()),
        sleep=lambda _: None,
    )
    try:
        result: Result = retrying(lambda: hooks.attempt())
        return result
    finally:
        vars(hooks).clear()


def with_second_try(action: Callable[[], None], make_room: Callable[[], None]) -> None:
    """For work that can be repeated and has no smaller form."""
    chances = [True]
    retry(action, when=lambda error: is_oom(error) and bool(chances) and chances.pop(), recover=lambda _: make_room())
