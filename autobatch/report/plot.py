"""A report as a figure."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autobatch.errors import AutobatchError
from autobatch.memory.forecast import Forecast
from autobatch.report.records import ReportFields

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(report: ReportFields) -> Figure:
    try:
        from matplotlib import pyplot
    except ImportError as missing:
        raise AutobatchError("report.plot() needs matplotlib: pip install matplotlib") from missing
    measured = [(trial, trial.peak_bytes) for trial in report.trials if trial.peak_bytes is not None]
    unit, scale = (
        ("GiB", 2**30)
        if max((peak for _, peak in measured), default=report.limit_bytes or 0) >= 2**30
        else ("MiB", 2**20)
    )
    figure, axes = pyplot.subplots(layout="constrained")
    if report.curves:
        widest = 1.15 * max([report.largest_passed, report.batch_size, 4])
        sizes = [widest * step / 100 for step in range(101)]
        axes.plot(sizes, [Forecast(report.curves).peak_bytes(size) / scale for size in sizes], label="forecast")
    for fits, label, style in ((True, "fits", "go"), (False, "does not fit", "rx")):
        if points := [(trial.batch_size, peak / scale) for trial, peak in measured if trial.fits == fits]:
            axes.plot(*zip(*points, strict=True), style, label=label)
    if report.limit_bytes is not None and report.limit_bytes < 4 * max((peak for _, peak in measured), default=2**62):
        axes.axhline(report.limit_bytes / scale, color="black", linestyle="--", label="limit")
        if report.headroom:
            lowest = report.limit_bytes * (1 - report.headroom)
            axes.axhspan(lowest / scale, report.limit_bytes / scale, color="gray", alpha=0.3, label="headroom")
    axes.set(xlabel="batch size", ylabel=f"peak memory ({unit})", title=f"Batch size {report.batch_size}")
    axes.set_ylim(bottom=0)
    if report.samples_per_second:
        speed = axes.twinx()
        speed.plot(*zip(*report.samples_per_second.items(), strict=True), "m.-", label="samples a second")
        speed.set(ylabel="samples a second", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure
