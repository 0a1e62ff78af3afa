"""For which batches an analysis stands, and how it is weighed against the next one, which sees other rows."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from autobatch.data.differences import differing_rows
from autobatch.data.layouts import ShortAxis
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path
from autobatch.guard.policy import Stats
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.analysis.values import Evidence, Reason

logger = logging.getLogger("autobatch")
_CHANGED = (
    "The step %s changed since its last analysis, in a way that no micro-batch showed: %s. Up to %d of the last %d "
    "batches were split as before, and their results may be inexact. Later batches follow the new analysis."
)
# A step can change in ways that its micro-batches do not show, so an analysis stands for only so many batches.
_FIRST_LIFETIME, _LONGEST_LIFETIME = 128, 1024


@dataclass
class KeptAnalysis:
    """An analysis, and for how many batches it stands."""

    analysis: Analysis
    cost: float  # of the batch that was analysed
    made_at: Stats
    lifetime: int
    structures: dict[Path, object]  # of the entries that stayed whole. A further view in a list would be one more.
    short_axes: set[ShortAxis]
    is_in_doubt: bool = False  # the last try at replacing it found a slight difference

    @classmethod
    def of(cls, analysis: Analysis, batch: Batch, now: Stats) -> KeptAnalysis:
        lifetime = 1 if analysis.is_out_of_memory else _FIRST_LIFETIME  # the shortage may pass
        lifetime, layout = 0 if analysis.is_of_first_call else lifetime, analysis.layout
        structures = layout.structures_left_whole(batch.inputs) if layout else {}
        short_axes = layout.short_axes(batch.inputs) if layout else set()
        return cls(analysis, batch.cost, replace(now), lifetime, structures, short_axes)

    def stands_for(self, batch: Batch, now: Stats) -> bool:
        return self._age(now) <= self.lifetime and self._suits(batch)

    def followed_by(self, new: KeptAnalysis, batch: Batch) -> KeptAnalysis:
        """The one to keep, now that this batch has been analysed."""
        old, age, evidence = self.analysis, self._age(new.made_at), _evidence_of(new.analysis)
        if age > self.lifetime and self._outweighs(evidence) and self._suits(batch):
            return replace(self, lifetime=age + _FIRST_LIFETIME, is_in_doubt=evidence is Evidence.SLIGHT_DIFFERENCE)
        if old.reason is None and old.layout == new.analysis.layout:
            new.analysis.unvaried &= old.unvaried  # or values that vary in turn would never settle
        if old.expected is not None and new.analysis.expected is not None:
            new.analysis.expected = new.analysis.expected.after(old.expected)
        if _evidence_of(old) is Evidence.LARGE_DIFFERENCE and not _runs_other_code(old, new.analysis):
            # Rows that agree do not show that those which differed would now.
            new.analysis.reason = old.reason
        if age > self.lifetime:
            new.lifetime = max(new.lifetime, min(2 * self.lifetime or 1, _LONGEST_LIFETIME))
            later_splits = new.made_at.split_steps - self.made_at.split_steps - 1
            if later_splits > 0 and self._has_seen_form_of(batch) and (change := _unseen_change(old, new.analysis)):
                logger.warning(_CHANGED, "has" if change.is_certain else "may have", change.text, later_splits, age)
        return new

    def _age(self, now: Stats) -> int:
        # Loading a state can set the counts back.
        return abs(now.steps + now.skipped - self.made_at.steps - self.made_at.skipped)

    def _suits(self, batch: Batch) -> bool:
        analysis = self.analysis
        rows = 1 if analysis.layout is None else batch.rows_under(analysis.layout)
        if rows is None or rows > analysis.max_rows or not self._has_seen_form_of(batch):
            return False
        if analysis.reason is not None:
            return not (analysis.is_out_of_memory and batch.cost < self.cost)
        differing = differing_rows(batch.with_layout(analysis.layout), analysis.unvaried) if analysis.unvaried else {}
        return not any(map(differing.get, analysis.unvaried))

    def _has_seen_form_of(self, batch: Batch) -> bool:
        """False if the batch has entries that the analysed one lacked, or is longer along one of its short axes."""
        if (layout := self.analysis.layout) is None:
            return True
        if batch.rows_under(layout) is None or layout.structures_left_whole(batch.inputs) != self.structures:
            return False
        return not self.short_axes or self.short_axes <= layout.short_axes(batch.inputs)

    def _outweighs(self, evidence: Evidence | None) -> bool:
        """A long run is analysed so often that one unlucky row must not cost it the only strategy that fits."""
        if evidence is Evidence.SLIGHT_DIFFERENCE:
            return self.analysis.reason is None and not self.is_in_doubt
        return evidence is Evidence.NO_RESULT and _evidence_of(self.analysis) is not evidence


def _evidence_of(analysis: Analysis) -> Evidence | None:
    return analysis.reason.evidence if analysis.reason else None


def _runs_other_code(old: Analysis, new: Analysis) -> bool:
    return old.expected is not None and new.expected is not None and old.expected.places != new.expected.places


def _unseen_change(old: Analysis, new: Analysis) -> Reason | None:
    return _change_in_step(old, new) or _change_in_module(old, new)


def _change_in_step(old: Analysis, new: Analysis) -> Reason | None:
    """Why it has become wrong to accumulate as `old` says. If other code runs, a micro-batch would have shown that."""
    if old.reason is not None or _runs_other_code(old, new):
        return None
    if new.reason is not None:
        return new.reason if new.expected is not None else None  # one that did not get that far has seen no change
    return None if new.loss == old.loss else Reason("its loss is divided in another way")


def _change_in_module(old: Analysis, new: Analysis) -> Reason | None:
    """Why it has become wrong to chunk as `old` says. If a module runs other code, a chunk would have shown that."""
    if not old.has_chunked or old.layout != new.layout:
        return None
    for module, ways in old.chunkable().items():
        for signature in ways.keys() - new.chunkable().get(module, {}).keys():
            if reason := new.mixing().get((module, signature, ways[signature].expected.places)):
                return reason
    return None
