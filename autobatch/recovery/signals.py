"""Holding signals back while a handler would see a trial's state, or have what it does traced and undone."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

# Those with which a job is asked to save a checkpoint or to stop.
_REQUESTS = {"SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"}


class HeldSignals(ExitStack):
    """Inside it, Python's handlers run only at `deliver()` or at the end. Ctrl-C also acts inside `interruptible`."""

    def __enter__(self) -> HeldSignals:
        self._pending: list[tuple[Callable[..., Any], int]] = []
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._is_interruptible = False
        self.callback(self.deliver)
        for number in signal.Signals if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            if callable(handler) and (number.name in _REQUESTS or handler is signal.default_int_handler):
                self._handlers[number] = handler
                self.callback(signal.signal, number, handler)
                signal.signal(number, self._hold)
        return self

    def _hold(self, number: int, _: object) -> None:
        if self._is_interruptible and self._handlers[number] is signal.default_int_handler:
            self._is_interruptible = False  # so that a second Ctrl-C cannot cut the restoring short
            raise KeyboardInterrupt
        self._pending.append((self._handlers[number], number))

    @property
    def are_pending(self) -> bool:
        return bool(self._pending)

    def deliver(self) -> None:
        while self._pending:
            handler, number = self._pending.pop(0)
            handler(number, None)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For the user's own code, which may run for long."""
        try:
            self._is_interruptible = True
            yield
        finally:
            self._is_interruptible = False


class _UntilSecondInterrupt(HeldSignals):
    """The first Ctrl-C waits too, because one that is raised while operators are watched can abort the process."""

    def _hold(self, number: int, frame: object) -> None:
        if (interrupt := (signal.default_int_handler, number)) in self._pending:
            self._pending.remove(interrupt)
            raise KeyboardInterrupt
        super()._hold(number, frame)


@contextmanager
def signals_held() -> Iterator[None]:
    """Handlers run when the outermost of these ends, and only a second Ctrl-C acts at once."""
    is_held = isinstance(getattr(signal.getsignal(signal.SIGINT), "__self__", None), _UntilSecondInterrupt)
    with nullcontext() if is_held else _UntilSecondInterrupt():
        yield
