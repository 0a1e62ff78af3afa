"""Code that Python runs only when different rows meet, such as a loss that it skips if it finds no triplet."""

from __future__ import annotations

from autobatch.data.micro_batches import Batch
from autobatch.strategies.analysis.runs import Runner
from autobatch.strategies.analysis.trace import Trace
from autobatch.strategies.analysis.values import Evidence, Reason
from autobatch.strategies.expected import Place, places_of


def runs_code_only_together(runner: Runner, rows: Batch, analysed: Trace, *, is_fake: bool) -> Reason | None:
    """Halves the rows for as long as a half runs code that `analysed` lacks. One row's own code is left to the guard.

    What such code adds to the loss may be zero for these rows, so it is the code that is compared.
    """

    def places_in(batch: Batch) -> frozenset[Place]:
        run = runner.run(batch, is_fake=is_fake, like=analysed)
        if run.is_out_of_memory and not is_fake:
            run = runner.run(batch, is_fake=True, like=analysed)
        return places_of(run.trace.ops)

    if not (unseen := places_in(rows) - places_of(analysed.ops)):
        return None
    # Fake tensors alone can take another path, since a mask without values selects everything.
    unseen -= places_in(rows.copies_of(0, 2 * rows.min_rows))
    while unseen and len(halves := rows.split(-(-rows.rows // 2))) > 1:
        found = next(((half, places) for half in halves if (places := unseen & places_in(half))), None)
        if found is None:
            site = min(str(site) for site, _ in unseen)
            return Reason(f"the code at {site} runs only when different rows meet", False, Evidence.LARGE_DIFFERENCE)
        rows, unseen = found
    return None
