"""Which layouts of a batch are worth analysing, and which to use if none can be accumulated."""

from __future__ import annotations

from torch import nn

from autobatch.data.layouts import Layout
from autobatch.data.micro_batches import Batch
from autobatch.step.base import Step
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.analysis.values import Reason

_MOST_OPERATORS, _MOST_OUT_OF_MEMORY = 5000, 3  # in all layouts together


def rules_out(earlier: Analysis, layout: Layout, batch: Batch) -> bool:
    """Whether what was seen of an earlier layout makes it pointless to try this one."""
    if earlier.layout is None:
        return False
    if earlier.is_out_of_memory:  # then only what it left whole can have the rows
        return any(map(earlier.layout.holds_rows, layout.axes))
    if not earlier.has_finished:
        return False
    # A step that ran on copies of one item of a list treats its items alike.
    if any(layout.splits_only_some(batch.inputs, path) for path in earlier.layout.axes):
        return True
    # Leaving an entry whole cannot keep rows apart that were seen to meet, unless it is a table to look up in.
    return layout.axes.items() <= earlier.layout.axes.items() and not _is_about_indexing(earlier.reason)


def _is_about_indexing(reason: Reason | None) -> bool:
    return reason is not None and reason.text.startswith(("`index", "`gather", "`embedding"))


def is_hopeless(step: Step, tried: list[Analysis]) -> bool:
    """Whether no further layout is worth its time."""
    last, useful = tried[-1], [each for each in tried if not each.saves_little]
    if last.is_out_of_memory:
        # If other rows got through the model, it is this layout that has left too much whole.
        has_better = any(each.has_finished for each in useful) or bool(useful[0].chunkable())
        return has_better or step.has_weight or sum(each.is_out_of_memory for each in tried) == _MOST_OUT_OF_MEMORY
    if not last.saves_little and (last.changes_state or (not step.is_atomic and last.chunkable())):
        return True
    counted = tried[1:] if tried[0].saves_little else tried  # or a large model would never get to its real rows
    return sum(each.operators for each in counted) > _MOST_OPERATORS


def best_of(step: Step, tried: list[Analysis]) -> Analysis:
    """The likeliest that can be chunked. Otherwise one that is exact, or else the likeliest for an inexact split."""
    useful = [each for each in tried if not each.saves_little]
    finished = [each for each in useful if each.has_finished]
    # The likeliest layout may be right although so few rows raise an error, as pairs stacked in halves do.
    plausible = [*useful[:1], *finished] if step.is_atomic else useful
    kept_apart = [(each, _kept_apart(each, useful[0])) for each in plausible if each.chunkable()]
    # Time steps stay apart in some of the modules that keep the real rows apart, and meet in the others.
    chunked = [
        one
        for one, modules in kept_apart
        if (modules or one is useful[0]) and not any(modules < others for _, others in kept_apart)
    ]
    exact = [each for each in tried if each.reason is None]
    too_large = [each for each in tried if each.is_out_of_memory]
    nothing = Analysis(None, Reason("the batch has no rows that could be split", False))
    others = sorted(tried, key=lambda each: not (each.has_finished and each.chunkable()))  # although they save little
    return [*chunked, *exact, *finished, *too_large, *others, nothing][0]


def _kept_apart(analysis: Analysis, likeliest: Analysis) -> set[nn.Module]:
    """Its chunkable modules. Those that a tensor does not reach cannot tell which of its axes has the rows."""
    axes, likeliest_axes = (each.layout.axes if each.layout else {} for each in (analysis, likeliest))
    return set(analysis.chunkable()).difference(likeliest.unreached() if axes.keys() & likeliest_axes else ())
