"""Each micro-batch's share of the loss, which is its part of the whole batch's denominator.

That denominator is known only after the last forward pass. Until then the shares rest on an estimate of it, and the
gradients are rescaled when the estimate changes, so that no row has to be run twice.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from autobatch.data.micro_batches import Batch
from autobatch.state.modules import ModuleState
from autobatch.state.saved import SavedState
from autobatch.step.autograd import leaves_behind
from autobatch.step.base import Step
from autobatch.strategies.analysis.values import Reading
from autobatch.strategies.errors import NeedsCountsFirst, NotExact
from autobatch.strategies.joining import Joiner, Rule, are_close, whole_divisor
from autobatch.strategies.observer import Observer
from autobatch.strategies.totals import GradientTotals

Readings = Sequence[Mapping[Reading, float]]


def count_first(step: Step, micro_batches: list[Batch], rule: Rule, state: SavedState) -> Readings:
    """Read the denominators in a pass without gradients. Collective for a sharded model."""
    observer, modules = Observer(None, rule.denominators, has_wrappers=False), ModuleState(state.inventory.modules, ())
    with torch.no_grad():
        for batch in micro_batches:
            with observer.watching():
                step.forward(batch)
    modules.restore()
    if state.objects is not None:
        state.objects.restore()
    state.variables.restore(only_results=False)
    state.restore_generators()
    torch.clear_autocast_cache()  # these casts have no gradient
    return observer.readings


class Shares:
    """Gives the shares one by one. `used` has them as they stand after all rescaling."""

    def __init__(
        self,
        step: Step,
        micro_batches: list[Batch],
        rule: Rule,
        state: SavedState,
        counted: Readings | None,
        *,
        is_checked: bool,
    ) -> None:
        self._rule, self._state, self._is_training = rule, state, step.is_training
        self._rows = [batch.rows for batch in micro_batches if not batch.is_padding]
        self._is_users, self._has_counted, self._is_checked = step.has_weight, counted is not None, is_checked
        self.used: list[float] = []
        self.contradiction: str | None = None  # how the analysis differs from the user's weights, if it does
        self.totals = GradientTotals(state.parameters() if step.is_training else (), len(micro_batches))
        self._estimate = 0.0
        self._leaves: dict[int, Tensor] = {}
        self._denominator = min(rule.denominators, key=lambda each: each.is_by_rows, default=None)
        self._can_rescale = step.model.defers_all_syncs() and state.can_rescale_gradients()
        self._known = step.shares(micro_batches[: len(self._rows)])
        if self._known is None and rule.how == "sum":
            self._known = [1.0] * len(self._rows)
        elif self._known is None and (
            not step.is_training
            or counted is not None
            or not self._can_rescale
            or not self._denominator
            or self._denominator.is_by_rows
        ):
            self._known = self._exact(counted or []) or self._by_rows()

    def next(self, readings: Readings, loss: Tensor | None, other_leaves: list[Tensor]) -> float:
        """The share of the micro-batch that has just been read."""
        index = len(self.used)
        if index >= len(self._rows):
            share = 0.0
        elif self._known is not None:
            share = self._known[index]
        else:
            found = leaves_behind([loss]) if loss is not None and not index else []
            known = {*self._leaves, *map(id, self._state.parameters()), *map(id, other_leaves)}
            if any(leaf.grad is not None and id(leaf) not in known for leaf in found):  # its earlier one has no copy
                raise NeedsCountsFirst
            self._leaves |= {id(leaf): leaf for leaf in (*found, *other_leaves)}
            share = self._estimated(readings)
        if not share and index < len(self._rows) and self._is_checked and loss is not None and math.isinf(loss.item()):
            raise NotExact("a micro-batch has a loss, but nothing to divide it by")
        self.used.append(share)
        return share

    def _estimated(self, readings: Readings) -> float:
        denominator, index = self._denominator, len(self.used)
        if denominator is None or not all(denominator.divisor in each for each in readings):
            return self._by_rows()[index]
        count = sum(each.get(denominator.counted, 0.0) for each in readings)
        estimate = whole_divisor(denominator, count * sum(self._rows) / sum(self._rows[: index + 1]))
        if not (estimate and math.isfinite(estimate)):  # if nothing at all counts, the whole batch's loss is this one's
            return float(index == len(self._rows) - 1)
        # Close to the true shares, the gradients stay in range in float16, and need rescaling only at the end.
        if not self._estimate or index == len(self._rows) - 1 or not 0.5 < estimate / self._estimate < 2:
            factor, self._estimate = self._estimate / estimate, estimate
            if any(self.used) and not math.isclose(factor, 1, rel_tol=1e-9):
                self.totals.put_back()
                self._state.rescale_gradients(self._leaves.values(), factor)
                self.used = [share * factor for share in self.used]
        return readings[-1][denominator.divisor] / self._estimate

    def finish(self, readings: Readings) -> None:
        """Compare the shares that were used with those that the denominators ask for."""
        if not self._is_training or self._rule.how not in ("mean", "sum"):
            return
        if self._is_checked and self._rule.how == "mean":
            exact: list[float] | None = Joiner(self._rows, readings).weights(self._rule)
        else:
            exact = [1.0] * len(self._rows) if self._rule.how == "sum" else self._exact(readings)
        has_nothing = self._denominator and not any(each.get(self._denominator.counted, 1) for each in readings)
        if not exact or has_nothing or are_close(exact, self.used[: len(exact)]):
            return
        if self._is_users:
            self.contradiction = "the loss divides by another count than weight= gives"
        elif self._known is not None and not self._has_counted:
            raise NeedsCountsFirst
        elif self._is_checked:
            raise NotExact("its denominator changes from one pass over the same rows to the next")

    def _exact(self, readings: Readings) -> list[float] | None:
        try:
            return Joiner(self._rows, readings[: len(self._rows)]).weights(self._rule) if readings else None
        except NotExact:
            return None

    def _by_rows(self) -> list[float]:
        return [rows / max(sum(self._rows), 1) for rows in self._rows]
