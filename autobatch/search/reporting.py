"""Building the report from a finished search."""

from __future__ import annotations

from torch import Tensor

from autobatch.data.sources import Source
from autobatch.errors import NothingFitsError
from autobatch.memory.device import Usage
from autobatch.memory.forecast import Curve, Forecast
from autobatch.memory.storages import bytes_of, local_bytes
from autobatch.recovery.oom import Cause, cause_of
from autobatch.report import Breakdown, Report
from autobatch.report.advice import Evidence, advise
from autobatch.search.descent import MEMORY_LIMITS, Answer
from autobatch.search.trial import Measurement, TrialRunner
from autobatch.settings import SearchSettings
from autobatch.state.optimizers import parameters_of, state_copies, state_of
from autobatch.units import format_bytes

MODULES_NAMED = 5
_GARBAGE_WORTH_NOTING = 0.02  # of the limit


def build_report(
    runner: TrialRunner, settings: SearchSettings, answer: Answer, rates: dict[int, float], ranks_on_device: int
) -> Report:
    """If nothing fits, the figures are those of the smallest size tried."""
    memory, model, batch_size = runner.memory, runner.model, answer.batch_size
    shown_size = batch_size or min(each.request.batch_size for each in runner.measurements)
    at_size = [each for each in runner.measurements if each.request.batch_size == shown_size]
    breakdown = _breakdown(runner, answer, at_size[-1].usage, shown_size)
    held_bytes = int(sum(breakdown.model_dump(exclude={"other_processes_bytes"}).values()))
    optimized = parameters_of(runner.state.optimizers)
    evidence = Evidence(
        model,
        breakdown,
        min(answer.limit_bytes or held_bytes, max(held_bytes, 1)),
        memory.total_bytes(),
        lone_unit_bytes=model.lone_unit_bytes(),
        idle_gradient_bytes=0 if runner.step.has_default_optimizers else runner.idle_gradients.idle_bytes(optimized),
        ranks_on_device=ranks_on_device,
        may_defragment=memory.may_defragment(),
        is_short=answer.limited_by in MEMORY_LIMITS or answer.limited_by == "other_rank",
        fits=bool(batch_size),
    )
    # At least this much is needed: a step that failed may have had more to allocate.
    needed = max(held_bytes - breakdown.unused_reserved_bytes, answer.reached_bytes or 0)
    budget = settings.budget_bytes(answer.limit_bytes)
    by_module = answer.forecast.growth_by_owner(batch_size or 1) if answer.forecast else {}
    return Report(
        batch_size=batch_size,
        limited_by=answer.limited_by,
        trials=[each.as_trial() for each in runner.measurements],
        limit_bytes=answer.limit_bytes,
        total_bytes=memory.total_bytes(),
        missing_bytes=needed - budget if not batch_size and budget is not None and needed > budget else None,
        headroom=settings.headroom,
        accumulation_steps=_accumulation_steps(settings, batch_size * model.data_parallel_size()),
        device=str(memory.device),
        tightest_rank=answer.tightest_rank,
        breakdown=breakdown,
        activations_by_module=dict(list(by_module.items())[:MODULES_NAMED]),
        samples_per_second=dict(sorted(rates.items())),
        advice=advise(evidence),
        notes=[
            *runner.step.notes(),
            *runner.notes,
            *_data_notes(runner.source),
            *_output_notes(runner, answer, at_size[-1].usage),
            *_compilation_notes(at_size, answer.limit_bytes),
        ],
        curves=_curves(answer.forecast, batch_size, at_size[-1].usage),
    )


def _accumulation_steps(settings: SearchSettings, samples: int) -> int:
    return (
        settings.effective_batch_size // samples
        if settings.effective_batch_size and samples
        else settings.accumulation_steps
    )


def nothing_fits(report: Report) -> NothingFitsError:
    trials = sorted(report.trials, key=lambda trial: (trial.batch_size, trial.fits))
    where = "" if report.tightest_rank is None else f" on rank {report.tightest_rank}"
    budget = format_bytes(None if report.limit_bytes is None else report.limit_bytes * (1 - report.headroom))
    if report.limited_by == "other_rank":
        finding = f"Not even the smallest batch fits in the memory{where}, whose own error has the figures."
    elif report.is_estimate:
        finding = f"Not even the smallest batch would fit in {budget}."
    else:
        cause = f"Its peak was {format_bytes(trials[0].peak_bytes)}."
        if trials[0].error:
            cause = f"It raised: {trials[0].error}"
            if cause_of(RuntimeError(trials[0].error)) is Cause.TOO_SMALL and trials[1:] and trials[1].error:
                cause += f"\nA batch of {trials[1].batch_size} raised: {trials[1].error}"
        finding = f"Not even a batch of {trials[0].batch_size} fits in {budget}{where}. {cause}"
    if report.missing_bytes:
        finding += f"\n{'About' if report.curves else 'At least'} {format_bytes(report.missing_bytes)} more is needed."
    return NothingFitsError(f"{finding}\n\n{report}", report)


def _breakdown(runner: TrialRunner, answer: Answer, usage: Usage, batch_size: int) -> Breakdown:
    memory, model, parameters = runner.memory, answer.forecast, runner.model.parameters()
    trained = [parameter for parameter in parameters if parameter.requires_grad and runner.step.is_training]
    known = Breakdown(
        parameters_bytes=bytes_of(parameters, memory.device),
        gradients_bytes=local_bytes(trained, memory.device),
        optimizer_bytes=_optimizer_bytes(runner, trained),
        gathered_bytes=sum(wrapper.gathered_bytes() for wrapper in runner.model.wrappers),
    )
    tensor_peak, in_use = usage.tensor_peak_bytes or 0, memory.in_use_bytes() or 0
    unused = max(0, (usage.peak_bytes or 0) - tensor_peak)
    without_samples = int(model.peak_bytes(0)) if model else in_use + known.gradients_bytes
    if not answer.batch_size:  # the step stopped early, so add what else the process holds to what it was going to need
        others = in_use - bytes_of([*parameters, *state_of(runner.state.optimizers)], memory.device)
        without_samples = max(without_samples, sum(known.model_dump().values()) + others)
        tensor_peak = max(tensor_peak, without_samples, int(model.peak_bytes(batch_size)) if model else 0)
    return known.completed(tensor_peak, without_samples, unused, memory.other_processes_bytes())


def _optimizer_bytes(runner: TrialRunner, trained: list[Tensor]) -> int:
    """As measured or, if no step got as far as an update, as the optimizers are known to keep."""
    device = runner.memory.device
    if runner.optimizer_bytes is not None:
        return runner.optimizer_bytes
    if not runner.state.optimizers:
        return 2 * local_bytes(trained, device)  # AdamW's
    groups = [(optimizer, group) for optimizer in runner.state.optimizers for group in optimizer.param_groups]
    return sum(state_copies(optimizer, group) * local_bytes(group["params"], device) for optimizer, group in groups)


def highest_curves(model: Forecast) -> list[Curve]:
    """The few curves that are ever the highest."""
    sizes = [0, *(2 ** (power / 4) for power in range(100))]
    return list(dict.fromkeys(max(model.curves, key=lambda curve: curve.at(size)) for size in sizes))


def _curves(model: Forecast | None, batch_size: int, usage: Usage) -> list[Curve]:
    """Scaled to pass through the measured peak."""
    if model is None:
        return []
    scale = usage.peak_bytes / model.peak_bytes(batch_size) if batch_size and usage.peak_bytes else 1
    return [Curve().plus(curve, scale) for curve in highest_curves(model)]


def _output_notes(runner: TrialRunner, answer: Answer, usage: Usage) -> list[str]:
    sample_bytes, limit = runner.output_size.sample_bytes, answer.limit_bytes
    needed = sample_bytes * answer.batch_size
    if not (runner.step.is_in_users_loop and needed and limit and answer.forecast):
        return []
    if (usage.peak_bytes or 0) + needed <= limit:
        return []
    curves = [curve.plus(Curve(0, sample_bytes)) for curve in _curves(answer.forecast, answer.batch_size, usage)]
    return [
        f"The model's outputs take {format_bytes(needed)}, and no room is left for a second set. If your loop holds "
        "them during the next step, as `logits, loss = model(x, y)` does, delete them first, or use a batch size of "
        f"{Forecast(curves).largest_batch_size(usage.peak_bytes or 0)}."
    ]


def _compilation_notes(at_size: list[Measurement], limit_bytes: int | None) -> list[str]:
    garbage_bytes = max(each.garbage_bytes for each in at_size)
    if limit_bytes is None or garbage_bytes < _GARBAGE_WORTH_NOTING * limit_bytes:
        return []
    return [
        f"Compiling leaves {format_bytes(garbage_bytes)} of tensors until Python next collects all garbage, and room "
        "is left for that. The usual cause is a graph break, which TORCH_LOGS=graph_breaks shows."
    ]


def _data_notes(source: Source) -> list[str]:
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
