"""A report as text and as a figure."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from autobatch.errors import AutobatchError
from autobatch.forecast import Forecast
from autobatch.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from autobatch.report import Breakdown, Report, Trial

_WIDTH = 100
_LIMITS = {
    "memory_limit": "memory_limit",
    "device_memory": "the device's memory",
    "host_memory": "the host's memory",
    "out_of_memory": "out-of-memory errors at larger sizes",
    "kernel_limit": "a kernel that refuses larger sizes",
    "data": "the amount of data",
    "default_ceiling": "the default ceiling for a stream",
    "max_batch_size": "max_batch_size",
    "start": "start",
    "speed": "speed, since larger sizes are no faster",
    "other_rank": "another rank",
}
_PARTS = {
    "parameters_bytes": "parameters",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activations_bytes": "activations",
    "gathered_bytes": "gathered FSDP units",
    "unused_reserved_bytes": "reserved but unused",
    "other_bytes": "other",
}


def describe(report: Report) -> str:
    answer = (
        f"Batch size {report.batch_size}" if report.batch_size else "Nothing fits" if report.trials else "Out of memory"
    )
    sections = [
        [
            f"{answer} on {report.device}, limited by {_LIMITS.get(report.limited_by, report.limited_by)}",
            f"Limit {format_bytes(report.limit_bytes)}, less {report.headroom:.0%} headroom"
            + (f"; at least {format_bytes(report.missing_bytes)} is missing" if report.missing_bytes else "")
            + ("" if report.tightest_rank is None else f"; the tightest rank is {report.tightest_rank}"),
        ],
        _trial_table(report.trials),
        describe_breakdown(report.breakdown, report.batch_size),
        _listing("Most activations", {name: format_bytes(held) for name, held in report.activations_by_module.items()}),
        _listing(
            "Samples a second", {f"at {size}": f"{rate:,.1f}" for size, rate in report.samples_per_second.items()}
        ),
        _listing(
            "Batch size with a remedy", {f"autobatch.{name}": str(size) for name, size in report.remedies.items()}
        ),
        *([paragraph(advice.text, "Advice: "), f"{'':8}{advice.code}"] for advice in report.advice),
        [paragraph(note, "Note: ") for note in report.notes],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def paragraph(text: str, lead: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))


def _listing(title: str, values: dict[str, str]) -> list[str]:
    width = max(map(len, values), default=0)
    return [f"{title}:", *(f"  {name:<{width}}  {value:>12}" for name, value in values.items())] if values else []


def _trial_table(trials: list[Trial]) -> list[str]:
    lines = [f"{'batch size':>12}  {'peak':>12}  {'seconds':>8}  result"] if trials else []
    for trial in trials:
        result = "fits" if trial.fits else "failed" if trial.error else "over the limit"
        result += " (probe)" if trial.is_probe else ""
        lines.append(f"{trial.batch_size:>12}  {format_bytes(trial.peak_bytes):>12}  {trial.seconds:>8.2f}  {result}")
    return lines


def describe_breakdown(breakdown: Breakdown, batch_size: int) -> list[str]:
    parts = {label: getattr(breakdown, name) for name, label in _PARTS.items() if getattr(breakdown, name)}
    total = sum(parts.values())
    lines = []
    for label, nbytes in parts.items():
        each = f"  ({format_bytes(nbytes / batch_size)} a sample)" if label == "activations" and batch_size else ""
        lines.append(f"  {label:<21}{format_bytes(nbytes):>12}  {nbytes / total:>4.0%}{each}")
    if lines:
        lines.append(f"  {'total':<21}{format_bytes(total):>12}")
    if breakdown.other_processes_bytes:
        lines.append(f"  {'other processes':<21}{format_bytes(breakdown.other_processes_bytes):>12}  (with the driver)")
    return lines


def draw(report: Report) -> Figure:
    try:
        from matplotlib import pyplot
    except ImportError as missing:
        raise AutobatchError("report.plot() needs matplotlib: pip install matplotlib") from missing
    measured = [(trial, trial.peak_bytes) for trial in report.trials if trial.peak_bytes is not None]
    unit, scale = ("GiB", 2**30) if any(peak >= 2**30 for _, peak in measured) else ("MiB", 2**20)
    figure, axes = pyplot.subplots(layout="constrained")
    if report.curves:
        widest = 1.15 * max([report.largest_passed, 4])
        sizes = [widest * step / 100 for step in range(101)]
        axes.plot(sizes, [Forecast(report.curves).peak_bytes(size) / scale for size in sizes], label="forecast")
    for fits, label, style in ((True, "fits", "go"), (False, "does not fit", "rx")):
        if points := [(trial.batch_size, peak / scale) for trial, peak in measured if trial.fits == fits]:
            axes.plot(*zip(*points, strict=True), style, label=label)
    if report.limit_bytes is not None and report.limit_bytes < 4 * max((peak for _, peak in measured), default=2**62):
        axes.axhline(report.limit_bytes / scale, color="black", linestyle="--", label="limit")
    axes.set(xlabel="batch size", ylabel=f"peak memory ({unit})", title=f"Batch size {report.batch_size}")
    axes.set_ylim(bottom=0)
    if report.samples_per_second:
        speed = axes.twinx()
        speed.plot(*zip(*report.samples_per_second.items(), strict=True), "m.-", label="samples a second")
        speed.set(ylabel="samples a second", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure
