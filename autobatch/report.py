"""What a search found, and the evidence."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict

from autobatch.errors import AutobatchError
from autobatch.forecast import Curve, Forecast
from autobatch.presentation import describe, draw
from autobatch.units import parse_memory_limit

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Trial(_Record):
    """One batch size that was run. A probe is a small one, traced for the forecast."""

    batch_size: int
    fits: bool
    peak_bytes: int | None
    seconds: float
    is_probe: bool = False
    error: str | None = None


class Breakdown(_Record):
    """The peak at the size found, in parts that add up to it. `other_processes_bytes` is apart from these."""

    parameters_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_bytes: int = 0
    activations_bytes: int = 0
    gathered_bytes: int = 0
    unused_reserved_bytes: int = 0
    other_bytes: int = 0
    other_processes_bytes: int = 0


class Advice(_Record):
    """A cause that the figures show, and a line of code to try."""

    kind: str
    text: str
    code: str

    def __str__(self) -> str:
        return f"{self.text} Try: {self.code}"


class Report(_Record):
    """The result of `tune`. `model_dump_json()` stores it, and `Report.model_validate_json()` opens it again."""

    format_version: Literal[1] = 1
    batch_size: int
    limited_by: str
    trials: list[Trial] = []
    limit_bytes: int | None = None
    total_bytes: int | None = None
    missing_bytes: int | None = None
    headroom: float = 0.0
    device: str = "cpu"
    tightest_rank: int | None = None
    breakdown: Breakdown = Breakdown()
    activations_by_module: dict[str, int] = {}
    samples_per_second: dict[int, float] = {}
    remedies: dict[str, int] = {}
    advice: list[Advice] = []
    notes: list[str] = []
    curves: list[Curve] = []

    @property
    def largest_passed(self) -> int:
        """The largest size that ran within the limit. `batch_size` is lower where headroom was taken from it."""
        return max((trial.batch_size for trial in self.trials if trial.fits), default=0)

    @property
    def peak_bytes(self) -> int | None:
        """The peak measured at `batch_size`."""
        at_size = [trial.peak_bytes for trial in self.trials if trial.fits and trial.batch_size == self.batch_size]
        return at_size[-1] if at_size else None

    def forecast(self, memory_limit: float | str) -> int:
        """The size that another limit would allow, with the same headroom and however much data there is.

        Nothing is run, so it is an estimate. 0 means that not one sample would fit.
        """
        limit_bytes = parse_memory_limit(memory_limit).in_bytes(self.total_bytes)
        if not any(curve.per_sample or curve.per_pair for curve in self.curves):
            raise AutobatchError(
                "This search has no memory model to forecast from: it needs two sizes whose memory was measured. "
                "Run it without start=, on at least three samples."
            )
        return Forecast(self.curves).largest_batch_size(limit_bytes * (1 - self.headroom))

    def plot(self) -> Figure:
        """Memory against batch size: forecast, trials and limit. Needs matplotlib."""
        return draw(self)

    def __str__(self) -> str:
        return describe(self)
