"""Telling a first call that only fills a cache from one that must see the whole batch, as ActNorm's does."""

from __future__ import annotations

from torch import nn

from autobatch.data.micro_batches import Batch
from autobatch.state.saved import SavedState
from autobatch.state.snapshot import Snapshot
from autobatch.state.variables import SavedVariables
from autobatch.strategies.analysis.checks import agree
from autobatch.strategies.analysis.pair import Sizes
from autobatch.strategies.analysis.runs import Run, Runner
from autobatch.strategies.analysis.writers import WriterWatch

_TOLERANCE = 1e-5  # the runs that are compared have the same rows and the same random values


class FirstCall:
    """What the analysis's first run changed, and the later ones left alone."""

    def __init__(self, first: Run, later: Run, state: SavedState) -> None:
        trace, repeated = first.trace, {later.trace.ops[position].key for position in later.trace.finished_writes()}
        writes = [position for position in trace.finished_writes() if trace.ops[position].key not in repeated]
        self._changed = first.changes.keys() - later.changes.keys()
        self._writers = {
            call.module for call in trace.calls if any(call.start <= each < (call.stop or 0) for each in writes)
        }
        self._has_written, self._is_fake = bool(writes), trace.runner.is_fake
        self._keeps_rows = any(trace.is_from_batch(ref) for each in writes for _, ref in trace.ops[each].inputs())
        self._state, self._long_ids, holders = state, state.rewritten_ids(), state.holders_of_results()
        self._holders = [(each, Snapshot([each], self._long_ids)) for each in holders]
        self._results = SavedVariables(holders, long_ids=self._long_ids)

    def have_results_changed_again(self) -> bool:
        """Unlike a snapshot, this passes over counters. Call it after a further run."""
        return bool(self._results.holders_of_results())

    def forget_what_has_changed_again(self) -> None:
        """Call it after a further run."""
        self._holders = [(each, snapshot) for each, snapshot in self._holders if not snapshot.is_outdated()]

    def modules_if_it_matters(self, runner: Runner, batch: Batch, row: int, sizes: Sizes) -> set[nn.Module] | None:
        """The modules that make those changes. None if other rows give the same in a first call as after this row."""
        if not (self._changed or self._has_written or self._holders):
            return None
        if self._is_fake:  # there are no values to compare
            return self._writers if self._keeps_rows else None
        other_rows = batch.copies_of(next((each for each in batch.complete_rows() if each != row), row), sizes.small)
        self._state.restore(all_variables=True)
        runner.run(batch.copies_of(row, sizes.large))
        second, third = runner.run(other_rows), runner.run(other_rows)
        self._state.restore(all_variables=True)
        watch = WriterWatch(self._state, [each for each, _ in self._holders], self._long_ids, self._changed)
        first = runner.run(other_rows, watch=watch.watching)
        is_unknown = any(run.is_out_of_memory for run in (first, second, third))
        # If later calls differ among themselves too, the first one's difference may be theirs.
        differs = _are_alike(second, third) and not _are_alike(second, first)
        return self._writers | set(watch.found) if self._keeps_rows or is_unknown or differs else None


def _are_alike(one: Run, other: Run) -> bool:
    """`other` may also have filled a cache."""
    if (one.error, one.is_finished) != (other.error, other.is_finished) or not _floats(one) <= _floats(other):
        return False
    result, other_result = (run.output if run.loss is None else run.loss for run in (one, other))
    return agree(result, other_result, _TOLERANCE)


def _floats(run: Run) -> set[object]:
    """Those that operators were given. One may scale only a gradient, which the loss would not show."""
    return {(op.key[0], repr(each)) for op in run.trace.ops for each in op.arguments.values() if type(each) is float}
