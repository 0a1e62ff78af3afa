"""The progress display."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_random_state = random.getstate()
try:  # importing rich draws from Python's generator, which the user may have seeded already
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
finally:
    random.setstate(_random_state)

_SAMPLES_PER_UPDATE = 64


class Display:
    """One line that says what the search is doing."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("Starting", total=None)

    def scanning(self, seen: int, total: int | None) -> None:
        if seen % _SAMPLES_PER_UPDATE == 1:
            self._progress.update(self._task, description="Finding the costliest samples", completed=seen, total=total)

    def trying(self, batch_size: int, done: int, *, is_probe: bool) -> None:
        description = f"{'Probing' if is_probe else 'Trying'} batch size {batch_size}"
        expected = max(done + (2 if is_probe else 1), 5)
        self._progress.update(self._task, description=description, completed=done, total=expected, refresh=True)

    def finished(self, batch_size: int) -> None:
        self._progress.update(self._task, description=f"Found batch size {batch_size}", completed=1, total=1)


@contextmanager
def display(wanted: bool | None) -> Iterator[Display]:
    """On stderr. With `wanted` None, only if that is a terminal."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)
    with progress if (console.is_terminal if wanted is None else wanted) else nullcontext():
        yield Display(progress)
