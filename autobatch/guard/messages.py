"""What the guard tells the user when a result may differ from the whole batch's, or when nothing fits."""

from __future__ import annotations

import logging

from torch import Tensor
from torch.optim import Optimizer

from autobatch.data.structure import name_of_input
from autobatch.errors import NothingFitsError
from autobatch.guard.progress import Order, Progress
from autobatch.report import Report
from autobatch.step.base import Step
from autobatch.strategies.totals import has_room_for_totals, too_coarse_for

logger = logging.getLogger("autobatch")
_CURE = (
    "To keep the result exact, use a smaller batch (autobatch.find_batch_size finds it) or more memory, or change that "
    "part of the step. exact=True raises instead."
)


class Warnings:
    """One step's warnings, which are given once or at growing intervals."""

    def __init__(self, step: Step, *, is_users_word: bool) -> None:
        self._step, self._is_users_word = step, is_users_word
        self._inexact_steps = 0
        self._given: set[str] = set()

    def of_side_effects(self, name: str | None) -> None:
        if name:
            self._warn_once(
                "The step changes `%s`, which belongs to no module. That happens again in each attempt and in each "
                "micro-batch, and a flag stays set although what it stands for may be undone. To have it happen once, "
                "keep it on the model.",
                name,
            )

    def of_uncopied(self, name: str | None) -> None:
        if name:
            self._warn_once(
                "The step changes %s in place, and no copy of it is kept, so a retry makes the change again. That does "
                "no harm to a clamp. Make any other change outside the step, to a copy, or to a buffer of the model.",
                name,
            )

    def of_standing_updates(self, optimizers: list[Optimizer]) -> bool:
        """Returns whether there are any."""
        for optimizer in optimizers[:1]:
            self._warn_once(
                "The step must be redone after %s has made an update, of which there is no copy to put back. The "
                "update is not repeated, but the code before it now runs on the updated weights, so the result may "
                "differ. stats.inexact_steps counts these steps. With exact=True, such copies are kept in advance.",
                type(optimizer).__name__,
            )
        return bool(optimizers)

    def of_rounding(self, progress: Progress, order: Order, parameters: list[Tensor]) -> None:
        """For a long sum of gradients that could not be kept in float32."""
        chunks = len(progress.batch.sizes(order.plan.chunk_size)) if order.plan.chunk_size else 1
        terms = max(chunks, order.micro_batches if self._step.is_atomic else 1)
        rounded = too_coarse_for(terms, parameters) if self._step.is_training else []
        if rounded and (terms == chunks or not has_room_for_totals(rounded)):
            self._warn_once(
                "Each gradient is now %s, whose rounding can put it off by several percent. Use a smaller batch, or "
                "keep the weights in float32 and use torch.autocast.",
                f"a sum of {terms} terms in {rounded[0].dtype}",
            )

    def of_missing_cache(self, progress: Progress, order: Order) -> None:
        """Given None for its cache, a model goes on without an error, and without the earlier tokens."""
        is_joined = order.micro_batches > 1 and not self._step.is_training and self._step.join is None
        if is_joined and progress.analysis and progress.analysis.output.leaves_out_a_cache():
            self._warn_once(
                "The batch is split, so the cache of keys and values in the step's output is None. To decode with it, "
                "do the whole loop inside the step, as model.generate does. Otherwise pass use_cache=False."
            )

    def of_inexactness(self, progress: Progress, order: Order, contradiction: str | None) -> bool:
        """Returns whether the result may differ from the whole batch's. `contradiction` is of the user's weights."""
        if not order.plan.is_exact:
            self._of_last_resort(progress, order.plan.rows_at_once(progress.batch))
            return True
        if order.micro_batches > 1 and progress.analysis and progress.analysis.doubt:
            self._warn_once(
                "The batch is split because a few rows give the same outputs together as apart, although %s. If the "
                "step sorts, cuts off or compares the rows' results, do that outside it. join= confirms the split.",
                progress.analysis.doubt.text,
            )
        if not (order.micro_batches > 1 and self._is_users_word and progress.analysis and progress.batch.rows > 1):
            return progress.has_standing_update
        doubt = progress.analysis.reason
        reason = doubt.text if doubt and (doubt.is_certain or not self._step.has_weight) else contradiction
        if reason:
            self._warn_once(
                "The batch is split as weight= or split= says, but the result may be inexact, because %s. Leave them "
                "out, and autobatch finds an exact strategy. stats.inexact_steps counts these steps.",
                reason,
            )
        return bool(reason)

    def _warn_once(self, text: str, *details: str) -> None:
        if text not in self._given:
            self._given.add(text)
            logger.warning(text, *details)

    def _of_last_resort(self, progress: Progress, rows: int) -> None:
        """For the first inexact step, the tenth, the hundredth and so on."""
        self._inexact_steps += 1
        if str(self._inexact_steps).rstrip("0") != "1":
            return
        if self._step.is_atomic:
            reason = progress.reason or "it does on another rank"
            effect = f"the result may differ from the whole batch's, because {reason}"
            cure = f"{_CURE} If you know the split to be right, say so with weight=."
        else:
            effect = "custom_step now runs on micro-batches, so there are more updates, each from fewer samples"
            cure = "train_step would keep the whole batch's update."
        axes = progress.batch.layout.axes if progress.batch.layout else {}
        if path := next(filter(axes.get, axes), None):
            cure += f"\n{name_of_input(path)} is split along dimension {axes[path]}. If that is wrong, pass split=."
        if progress.unsuitable:
            cure += f"\n{progress.unsuitable}."
        text = "Inexact step %d: no exact strategy fits, so the batch is split into micro-batches of %d, and %s. %s"
        logger.warning(text, self._inexact_steps, rows, effect, cure)


def nothing_fits(progress: Progress, device: str, *, is_exact: bool) -> NothingFitsError:
    batch, trials = progress.batch, progress.trials
    if trials:
        cause = f"It raised: {trials[-1].error}"
    elif progress.is_retry:
        cause = "Other strategies do not fit by a forecast, or did not for an earlier batch or on another rank."
    else:
        cause = "It is forecast to need more than memory_limit."
    if progress.analysis and (path := progress.analysis.row_numbers) is not None:
        finding = (
            f"No exact strategy fits this batch's {batch.rows} rows. It is not split, because {name_of_input(path)} "
            "seems to name rows by their number, and would name the wrong ones of a micro-batch."
        )
        advice = "Use a smaller batch, or say how to split it with split="
    elif is_exact and progress.reason and batch.rows > 1:
        finding = f"No exact strategy fits this batch's {batch.rows} rows. A split is inexact: {progress.reason}."
        advice = "Use a smaller batch, or pass exact=False to split it all the same"
    elif progress.split_error or not (batch.layout or batch.splitter.split or batch.rows_for_display() == 1):
        why = f" ({progress.split_error})" if progress.split_error else ""
        finding = f"This batch does not fit whole, and no way to split it was found{why}."
        advice = "Use a smaller batch, or say how to split it with split="
    else:
        rows = trials[-1].batch_size if trials else min(batch.min_rows, batch.rows)
        finding = (
            f"Not even a micro-batch of {rows} of this batch's {batch.rows_for_display() or batch.rows} rows fits."
        )
        advice = "Shorten the samples or lower min_micro_batch_size"
    if progress.unsuitable:
        cause += f"\n{progress.unsuitable}."
    updates = "The updates made from it so far stand" if progress.has_standing_update else "Nothing was updated from it"
    return NothingFitsError(
        f'{finding} {cause}\n{updates}. {advice}, or pass on_unfit="skip".',
        Report(batch_size=0, limited_by="out_of_memory", trials=trials, device=device),
    )
