"""A report as text."""

from __future__ import annotations

import textwrap

from autobatch.report.records import Breakdown, ReportFields, Trial
from autobatch.units import format_bytes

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
    "effective_batch_size": "effective_batch_size",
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


def describe(report: ReportFields) -> str:
    answer = (
        f"Batch size {report.batch_size}" if report.batch_size else "Nothing fits" if report.trials else "Out of memory"
    )
    if report.is_estimate:
        answer = f"Estimate: {f'batch size {report.batch_size}' if report.batch_size else 'nothing fits'}"
    sections = [
        [
            f"{answer} on {report.device}, limited by {_LIMITS.get(report.limited_by, report.limited_by)}",
            f"Limit {format_bytes(report.limit_bytes)}, less {report.headroom:.0%} headroom"
            + (
                f"; {'about' if report.curves else 'at least'} {format_bytes(report.missing_bytes)} is missing"
                if report.missing_bytes
                else ""
            )
            + (f"; {report.accumulation_steps} accumulation steps" if report.accumulation_steps > 1 else "")
            + ("" if report.tightest_rank is None else f"; the tightest rank is {report.tightest_rank}"),
        ],
        _trial_table(report.trials),
        _breakdown_table(report.breakdown, report.batch_size, report.is_estimate),
        _listing("Most activations", {name: format_bytes(held) for name, held in report.activations_by_module.items()}),
        _listing(
            "Samples a second", {f"at {size}": f"{rate:,.1f}" for size, rate in report.samples_per_second.items()}
        ),
        _listing(
            "Batch size with a remedy", {f"autobatch.{name}": str(size) for name, size in report.remedies.items()}
        ),
        *([_paragraph(advice.text, "Advice: "), f"{'':8}{advice.code}"] for advice in report.advice),
        [_paragraph(note, "Note: ") for note in report.notes],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _paragraph(text: str, lead: str) -> str:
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


def _breakdown_table(breakdown: Breakdown, batch_size: int, is_estimate: bool) -> list[str]:
    parts = {label: getattr(breakdown, name) for name, label in _PARTS.items() if getattr(breakdown, name)}
    total = sum(parts.values())
    lines = []
    for label, nbytes in parts.items():
        each = f"  ({format_bytes(nbytes / batch_size)} a sample)" if label == "activations" and batch_size else ""
        lines.append(f"  {label:<21}{format_bytes(nbytes):>12}  {nbytes / total:>4.0%}{each}")
    if lines:
        lines.append(f"  {'total':<21}{format_bytes(total):>12}")
    if breakdown.other_processes_bytes:
        label, remark = ("CUDA itself", "") if is_estimate else ("other processes", "  (with the driver)")
        lines.append(f"  {label:<21}{format_bytes(breakdown.other_processes_bytes):>12}{remark}")
    return lines
