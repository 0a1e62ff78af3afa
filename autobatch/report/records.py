"""The pydantic models that a report is stored as."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from autobatch.memory.forecast import Curve, Forecast


class Trial(BaseModel, frozen=True):
    """One batch size that was run. A probe is a small one, traced for the forecast."""

    batch_size: int
    fits: bool
    peak_bytes: int | None
    seconds: float
    is_probe: bool = False
    error: str | None = None


class Breakdown(BaseModel, frozen=True):
    """The peak at the size found, in parts that add up to it. `other_processes_bytes` is apart from these."""

    parameters_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_bytes: int = 0
    activations_bytes: int = 0
    gathered_bytes: int = 0
    unused_reserved_bytes: int = 0
    other_bytes: int = 0
    other_processes_bytes: int = 0

    def completed(
        self, tensor_peak: int, without_samples: int, unused_reserved: int, other_processes: int
    ) -> Breakdown:
        """From the weights and their state, the whole peak. Activations are what the batch adds to a step's peak."""
        known = {name: getattr(self, f"{name}_bytes") for name in ("parameters", "optimizer", "gradients", "gathered")}
        without_samples = max(min(without_samples, tensor_peak), sum(known.values()))
        for name in ("gathered", "gradients"):  # these are not all held at the same moment
            overlap = min(known[name], max(without_samples - tensor_peak, 0))
            known[name] -= overlap
            without_samples -= overlap
        return Breakdown(
            **{f"{name}_bytes": nbytes for name, nbytes in known.items()},
            activations_bytes=max(0, tensor_peak - without_samples),
            other_bytes=without_samples - sum(known.values()),
            unused_reserved_bytes=unused_reserved,
            other_processes_bytes=other_processes,
        )


class Advice(BaseModel, frozen=True):
    """A cause that the figures show, and a line of code to try."""

    kind: str
    text: str
    code: str

    def __str__(self) -> str:
        return f"{self.text} Try: {self.code}"


class ReportFields(BaseModel, frozen=True):
    """The data of a `Report`, from which its text and its plot are made."""

    format_version: Literal[1, 2] = 2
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
    accumulation_steps: int = 1
    is_estimate: bool = False

    @model_serializer(mode="wrap")
    def _in_its_own_format(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A report that was read as version 1 is written as it was."""
        later = ("accumulation_steps", "is_estimate") if self.format_version == 1 else ()
        return {name: value for name, value in serialize(self).items() if name not in later}

    @property
    def largest_passed(self) -> int:
        """The largest size that ran within the limit. `batch_size` is lower where headroom was taken from it."""
        return max((trial.batch_size for trial in self.trials if trial.fits), default=0)

    @property
    def peak_bytes(self) -> int | None:
        """The peak measured at `batch_size`, or that is forecast for it in an estimate."""
        if self.is_estimate and self.batch_size:
            return int(Forecast(self.curves).peak_bytes(self.batch_size)) - self.breakdown.other_processes_bytes
        at_size = [trial.peak_bytes for trial in self.trials if trial.fits and trial.batch_size == self.batch_size]
        return at_size[-1] if at_size else None
