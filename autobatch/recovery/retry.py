"""The retry loop that the search and the guard share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception

from autobatch.recovery.failure import Failure, let_go

Result = TypeVar("Result")


def retry(
    attempt: Callable[[], Result], *, when: Callable[[BaseException], bool], recover: Callable[[Failure], None]
) -> Result:
    """Run `attempt` until it returns, calling `recover` after each error that `when` accepts.

    `recover` runs once the error is gone, since its frames hold the failed step's tensors. It raises to give up.
    """
    failures: list[Failure] = []

    def note_failure(state: RetryCallState) -> None:
        if state.outcome is not None and (error := state.outcome.exception()) is not None:
            failures.append(Failure.of(error))
            let_go(error)

    def recover_from_failure(_: RetryCallState) -> None:
        if failures:
            recover(failures.pop())

    retrying = Retrying(
        retry=retry_if_exception(when), after=note_failure, before=recover_from_failure, sleep=lambda _: None
    )
    return retrying(attempt)
