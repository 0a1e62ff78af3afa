"""Turning a finished descent into a report."""

from __future__ import annotations

from torch import Tensor

from autobatch.errors import NothingFitsError
from autobatch.forecast import Curve, Forecast
from autobatch.memory.device import Usage
from autobatch.memory.storages import bytes_of, local_bytes
from autobatch.recovery.optimizers import parameters_of, state_copies, state_of
from autobatch.report import Breakdown, Report
from autobatch.search.advice import Evidence, advise, advise_on_sharing
from autobatch.search.descent import Descent
from autobatch.units import format_bytes

_MEMORY_LIMITS = ("memory_limit", "device_memory", "host_memory", "out_of_memory")
_MODULES_NAMED = 5
_GARBAGE_WORTH_NOTING = 0.02  # of the limit


def report_of(descent: Descent, batch_size: int, largest: int, ranks_on_device: int) -> Report:
    """`largest` is the largest size that fits, which `batch_size` is below if a smaller one is as fast."""
    runner, memory, controller = descent.runner, descent.runner.memory, descent.controller
    usage, limited_by = _usage_at(descent, batch_size), _limited_by(descent, largest)
    breakdown = _breakdown(descent, usage, fits=bool(batch_size))
    if limited_by in _MEMORY_LIMITS and batch_size == largest:
        advice = advise(_evidence(descent, breakdown, ranks_on_device))
    else:
        advice = advise_on_sharing(ranks_on_device, memory.total_bytes())
    by_module = controller.forecast.growth_by_owner(batch_size or 1) if controller.forecast else {}
    return Report(
        batch_size=batch_size,
        limited_by=limited_by,
        trials=descent.trials,
        limit_bytes=controller.limit_bytes,
        total_bytes=memory.total_bytes(),
        missing_bytes=None if batch_size else _missing_bytes(descent, breakdown),
        headroom=descent.settings.headroom,
        device=str(memory.device),
        breakdown=breakdown,
        activations_by_module=dict(list(by_module.items())[:_MODULES_NAMED]),
        samples_per_second=dict(sorted(descent.rates.items())),
        advice=advice,
        notes=[*runner.workload.notes(), *_data_notes(descent), *_compilation_notes(descent, batch_size)],
        curves=_curves(controller.forecast, batch_size, usage),
    )


def _evidence(descent: Descent, breakdown: Breakdown, ranks_on_device: int) -> Evidence:
    runner, memory = descent.runner, descent.runner.memory
    idle_bytes = (
        0 if runner.workload.has_own_optimizer else runner.census.idle_bytes(parameters_of(runner.snapshot.optimizers))
    )
    held_bytes = _held_bytes(breakdown)
    return Evidence(
        runner.model.module,
        breakdown,
        min(descent.controller.limit_bytes or held_bytes, max(held_bytes, 1)),
        memory.total_bytes(),
        is_sharded=runner.model.is_sharded,
        lone_unit_bytes=runner.model.lone_unit_bytes(),
        idle_gradient_bytes=idle_bytes,
        ranks_on_device=ranks_on_device,
        may_defragment=memory.may_defragment(),
    )


def _held_bytes(breakdown: Breakdown) -> int:
    return int(sum(breakdown.model_dump(exclude={"other_processes_bytes"}).values()))


def _missing_bytes(descent: Descent, breakdown: Breakdown) -> int | None:
    """At least this much: a step that failed may have had more to allocate."""
    budget = descent.controller.budget_bytes
    smallest = min(descent.controller.outcomes, key=lambda outcome: outcome.request.batch_size, default=None)
    needed = max(_held_bytes(breakdown) - breakdown.unused_reserved_bytes, (smallest and smallest.reached_bytes) or 0)
    return needed - budget if budget is not None and needed > budget else None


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
    if report.missing_bytes:
        finding += f"\nAt least {format_bytes(report.missing_bytes)} more is needed."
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


def _breakdown(descent: Descent, usage: Usage, *, fits: bool) -> Breakdown:
    """Activations are what the batch adds to the peak of a step with no samples."""
    runner, memory = descent.runner, descent.runner.memory
    parameters = runner.model.parameters()
    trained = [parameter for parameter in parameters if parameter.requires_grad and runner.workload.is_training]
    fixed = {
        "parameters_bytes": bytes_of(parameters, memory.device),
        "gradients_bytes": local_bytes(trained, memory.device),
        "optimizer_bytes": _optimizer_bytes(descent, trained),
        "gathered_bytes": sum(wrapper.gathered_bytes() for wrapper in runner.model.wrappers),
    }
    tensor_peak = usage.tensor_peak_bytes or 0
    model = descent.controller.forecast
    without_samples = int(model.peak_bytes(0)) if model else (memory.in_use_bytes() or 0) + fixed["gradients_bytes"]
    without_samples = max(min(without_samples, tensor_peak), sum(fixed.values()))
    if not fits:  # the step stopped early, so add what else the process holds to what it was going to need
        without_samples = max(without_samples, sum(fixed.values()) + _bystanding_bytes(descent, parameters))
    elif without_samples > tensor_peak:  # these are not all held at the same moment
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


def _bystanding_bytes(descent: Descent, parameters: list[Tensor]) -> int:
    memory, states = descent.runner.memory, state_of(descent.runner.snapshot.optimizers)
    return max(0, (memory.in_use_bytes() or 0) - bytes_of([*parameters, *states], memory.device))


def _optimizer_bytes(descent: Descent, trained: list[Tensor]) -> int:
    """As measured or, if no step got as far as an update, as the optimizers are known to keep."""
    runner, device = descent.runner, descent.runner.memory.device
    if runner.optimizer_bytes is not None:
        return runner.optimizer_bytes
    if not runner.snapshot.optimizers:
        return 2 * local_bytes(trained, device)  # AdamW's
    groups = [(optimizer, group) for optimizer in runner.snapshot.optimizers for group in optimizer.param_groups]
    return sum(state_copies(optimizer, group) * local_bytes(group["params"], device) for optimizer, group in groups)


def _curves(model: Forecast | None, batch_size: int, usage: Usage) -> list[Curve]:
    """The few curves that are ever the highest, scaled to pass through the measured peak."""
    if model is None:
        return []
    sizes = [0, *(2 ** (power / 4) for power in range(100))]
    highest = dict.fromkeys(max(model.curves, key=lambda curve: curve.at(size)) for size in sizes)
    scale = usage.peak_bytes / model.peak_bytes(batch_size) if batch_size and usage.peak_bytes else 1
    return [Curve().plus(curve, scale) for curve in highest]


def _compilation_notes(descent: Descent, batch_size: int) -> list[str]:
    at_size = (each.garbage_bytes for each in descent.measurements if each.request.batch_size == batch_size)
    garbage_bytes, limit_bytes = max(at_size, default=0), descent.controller.limit_bytes
    if limit_bytes is None or garbage_bytes < _GARBAGE_WORTH_NOTING * limit_bytes:
        return []
    return [
        f"Compiling leaves {format_bytes(garbage_bytes)} of tensors until Python next collects all garbage, and room "
        "is left for that. The usual cause is a graph break, which TORCH_LOGS=graph_breaks shows."
    ]


def _data_notes(descent: Descent) -> list[str]:
    source = descent.runner.source
    scan = source.scan
    if source.was_consumed:
        return [f"{source.count:,} samples were read, and the data cannot be read again. Make it anew to train."]
    if not scan.is_complete:
        of = f" of {source.count:,}" if source.is_count_known and source.count > scan.seen else ""
        found = "which differ in size" if scan.is_ragged else "all of one size"
        return [
            f"Only {scan.seen:,}{of} samples were read, {found}; a costlier one may come later. Pass lengths= "
            "or a larger scan_seconds=, or let autobatch.train_step guard the step."
        ]
    return [f"Samples differ in size, so trials used the costliest of all {scan.seen:,}."] if scan.is_ragged else []
