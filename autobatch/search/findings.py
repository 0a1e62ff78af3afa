"""Turning a finished descent into a report."""

from __future__ import annotations

from autobatch.errors import NothingFitsError
from autobatch.forecast import Curve, Forecast
from autobatch.memory.device import Usage
from autobatch.memory.storages import bytes_of, local_bytes
from autobatch.report import Breakdown, Report
from autobatch.search.descent import Descent
from autobatch.units import format_bytes


def report_of(descent: Descent, batch_size: int) -> Report:
    runner, memory = descent.runner, descent.runner.memory
    usage = _usage_at(descent, batch_size)
    return Report(
        batch_size=batch_size,
        limited_by=_limited_by(descent, batch_size),
        trials=descent.trials,
        limit_bytes=descent.controller.limit_bytes,
        total_bytes=memory.total_bytes(),
        headroom=descent.settings.headroom,
        device=str(memory.device),
        breakdown=_breakdown(descent, usage),
        notes=[*runner.workload.notes(), *_data_notes(descent)],
        curves=_curves(descent.controller.forecast, batch_size, usage),
    )


def nothing_fits(report: Report) -> NothingFitsError:
    trials = sorted(report.trials, key=lambda trial: (trial.batch_size, trial.fits))
    where = "" if report.tightest_rank is None else f" on rank {report.tightest_rank}"
    if report.limited_by == "other_rank":
        finding = f"Not even the smallest batch fits in the memory{where}, whose own error has the figures."
    else:
        budget = None if report.limit_bytes is None else report.limit_bytes * (1 - report.headroom)
        errors = list(dict.fromkeys(trial.error for trial in trials if trial.error))[:2]
        cause = f"Its peak was {format_bytes(trials[0].peak_bytes)}."
        cause = "It raised: " + "\nA larger size raised: ".join(errors) if trials[0].error else cause
        finding = f"Not even a batch of {trials[0].batch_size} fits in {format_bytes(budget)}{where}. {cause}"
    remedy = "Raise memory_limit, lower min_batch_size or headroom, or make the model or its samples smaller."
    return NothingFitsError(f"{finding}\n{remedy}\n\n{report}", report)


def _usage_at(descent: Descent, batch_size: int) -> Usage:
    """The measurement of the answer or, if nothing fits, of the smallest size."""
    batch_size = batch_size or min(trial.batch_size for trial in descent.trials)
    return [each.usage for each in descent.measurements if each.request.batch_size == batch_size][-1]


def _limited_by(descent: Descent, batch_size: int) -> str:
    controller = descent.controller
    name, ceiling = min(descent.ceilings.items(), key=lambda item: item[1])
    if batch_size == descent.settings.round_down(ceiling):
        return name
    if controller.is_bound_by_errors:
        failure = controller.smallest_failure()
        if not failure.is_memory:
            return "kernel_limit"
        if failure.reached_bytes is None or not descent.runner.memory.fragments:
            return "out_of_memory"
    if controller.limit_bytes is not None and controller.limit_bytes == descent.users_limit_bytes:
        return "memory_limit"
    return "host_memory" if descent.runner.memory.device.type == "cpu" else "device_memory"


def _breakdown(descent: Descent, usage: Usage) -> Breakdown:
    """Activations are what the batch adds to the peak of a step with no samples."""
    runner, memory = descent.runner, descent.runner.memory
    parameters = runner.model.parameters()
    trained = [parameter for parameter in parameters if parameter.requires_grad and runner.workload.is_training]
    fixed = {
        "parameters_bytes": bytes_of(parameters, memory.device),
        "gradients_bytes": local_bytes(trained, memory.device),
        "optimizer_bytes": runner.optimizer_bytes,
        "gathered_bytes": sum(wrapper.gathered_bytes() for wrapper in runner.model.wrappers),
    }
    tensor_peak = usage.tensor_peak_bytes or 0
    model = descent.controller.forecast
    without_samples = int(model.peak_bytes(0)) if model else (memory.in_use_bytes() or 0) + fixed["gradients_bytes"]
    without_samples = max(min(without_samples, tensor_peak), sum(fixed.values()))
    if descent.controller.answer and without_samples > tensor_peak:  # these are not all held at the same moment
        for name in ("gathered_bytes", "gradients_bytes"):
            overlap = min(fixed[name], without_samples - tensor_peak)
            fixed[name] -= overlap
            without_samples -= overlap
    return Breakdown(
        **fixed,
        activations_bytes=max(0, tensor_peak - without_samples),
        other_bytes=without_samples - sum(fixed.values()),
        unused_reserved_bytes=max(0, (usage.peak_bytes or 0) - tensor_peak),
        other_processes_bytes=memory.other_processes_bytes(),
    )


def _curves(model: Forecast | None, batch_size: int, usage: Usage) -> list[Curve]:
    """The few curves that are ever the highest, scaled to pass through the measured peak."""
    if model is None:
        return []
    sizes = [0, *(2 ** (power / 4) for power in range(100))]
    highest = dict.fromkeys(max(model.curves, key=lambda curve: curve.at(size)) for size in sizes)
    scale = usage.peak_bytes / model.peak_bytes(batch_size) if batch_size and usage.peak_bytes else 1
    return [Curve().plus(curve, scale) for curve in highest]


def _data_notes(descent: Descent) -> list[str]:
    scan = descent.runner.source.scan
    if not scan.is_complete:
        found = "which differ in size" if scan.is_ragged else "all of one size"
        return [
            f"Only {scan.seen:,} samples were looked at, {found}; a costlier one may come later. Pass lengths= or a "
            "larger scan_seconds=, or let autobatch.train_step guard the step."
        ]
    return [f"Samples differ in size, so trials used the costliest of all {scan.seen:,}."] if scan.is_ragged else []
