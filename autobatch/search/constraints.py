"""Going from the largest size that fits to one that also suits the training loop."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from autobatch.distributed.coordinator import Coordinator
from autobatch.search.descent import Answer
from autobatch.search.together import descend_on_all_ranks, run_together
from autobatch.search.trial import TrialRunner
from autobatch.settings import SearchSettings


def largest_divisor(
    runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator, sizes: list[int]
) -> Answer:
    """The largest of these sizes that fits, beside the gradients of earlier batches if it needs any. Collective."""
    own = (settings.effective_batch_size or 0) // runner.model.data_parallel_size()
    for batches, largest in zip((1, 2), sizes, strict=False) if sizes[0] == own else [(2, sizes[0])]:
        runner.step.batches_per_update = batches
        answer = descend_on_all_ranks(runner, settings.model_copy(update={"max_batch_size": largest}), coordinator)
        if answer.batch_size in (largest, 0):
            break
    if answer.limited_by == "max_batch_size" and answer.batch_size != settings.max_batch_size:
        answer = replace(answer, limited_by="effective_batch_size")
    return answer if answer.batch_size in sizes else first_that_passes(runner, settings, coordinator, answer, sizes)


def first_that_passes(
    runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator, largest: Answer, sizes: Iterable[int]
) -> Answer:
    """Of these falling sizes. Collective."""
    if settings.effective_batch_size:
        runner.step.batches_per_update = 2
    for size in (each for each in sizes if each <= largest.batch_size):
        fits = run_together(runner, settings, largest.limit_bytes, size, coordinator).fits
        if not coordinator.all_reduce_max(not fits)[0]:
            return replace(largest, batch_size=size)
    return replace(largest, batch_size=0)


def avoid_last_batch_of_one(
    runner: TrialRunner, settings: SearchSettings, coordinator: Coordinator, answer: Answer, dividing: list[int]
) -> Answer:
    """BatchNorm cannot take the statistics of a single row. Collective."""
    source, size = runner.source, answer.batch_size
    is_at_risk = runner.step.is_training and source.has_short_last_batch and runner.uses_batch_statistics
    (count,) = coordinator.all_reduce_max(source.count if is_at_risk and size > 1 and source.count % size == 1 else 0)
    if not count:
        return answer
    sizes = dividing or range(size, max(settings.smallest_batch_size, size // 2, 2) - 1, -settings.multiple_of)
    other = first_that_passes(
        runner, settings, coordinator, answer, (each for each in sizes if each > 1 and count % each != 1)
    )
    outcome = f"The answer is {other.batch_size} instead." if other.batch_size else "Give the loader drop_last=True."
    runner.notes.append(f"A size of {size} leaves a last batch of one row, which BatchNorm may refuse. {outcome}")
    return other if other.batch_size else answer
