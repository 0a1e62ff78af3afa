"""What Python does only when different rows meet, such as to add a loss term that it skips if it finds no triplet."""

from __future__ import annotations

from autobatch.data.micro_batches import Batch
from autobatch.strategies.analysis.runs import Runner
from autobatch.strategies.analysis.trace import Trace
from autobatch.strategies.analysis.values import Evidence, Reason
from autobatch.strategies.expected import Expected, Place, numbers_of, places_of


def differs_only_together(
    runner: Runner, rows: Batch, analysed: Trace, expected: Expected, *, is_fake: bool
) -> Reason | None:
    """Looks for code and numbers that `analysed` lacks, and halves the rows for as long as a half has them.

    What one row has alone, its micro-batch will show. The losses are not compared, since a term may be zero for now.
    """
    seen = places_of(analysed.ops)

    def unseen_in(batch: Batch) -> frozenset[Place]:
        run = runner.run(batch, is_fake=is_fake, like=analysed)
        if run.is_out_of_memory and not is_fake:
            run = runner.run(batch, is_fake=True, like=analysed)
        numbers = numbers_of(run.trace, expected.varying).items()
        others = {(line[0], each) for line, own in numbers for each in own - expected.numbers.get(line, own)}
        return (places_of(run.trace.ops) - seen) | others

    if not (unseen := unseen_in(rows)):
        return None
    # Fake tensors alone can take another path, since a mask without values selects everything.
    unseen -= unseen_in(rows.copies_of(0, 2 * rows.min_rows))
    while unseen and len(halves := rows.split(-(-rows.rows // 2))) > 1:
        found = next(((half, shown) for half in halves if (shown := unseen & unseen_in(half))), None)
        if found is None:
            site = min(str(site) for site, _ in unseen)
            text = f"the code at {site} runs, or gets another number, only when different rows meet"
            return Reason(text, False, Evidence.LARGE_DIFFERENCE)
        rows, unseen = found
    return None
