"""The plans by which a batch can be run, cheapest first, and running one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from autobatch.data.micro_batches import Batch
from autobatch.recovery.compilation import uncompiled
from autobatch.state.saved import SavedState
from autobatch.step.base import Step
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.checkpoint import checkpointed
from autobatch.strategies.chunk import chunked
from autobatch.strategies.offload import offload_activations
from autobatch.strategies.recompute import Recompute
from autobatch.torch_internals import has_cuda_graphs

Strategy = Literal["whole", "accumulate", "chunk", "checkpoint", "offload", "inexact"]
# Plans of one stage differ only in their size. Every rank runs a batch in the same stage.
STAGES = ("accumulate", "chunk", "checkpoint", "nested", "offload", "inexact", "inexact nested")
_CHUNKS_WHEN_NESTED = 8
_NEGLIGIBLE_SHARE = 0.002


class Plan(NamedTuple):
    """One way to run a batch."""

    stage: str = STAGES[0]
    micro_batch_size: int | None = None  # None if the function runs once, on the whole batch
    chunk_size: int | None = None
    checkpoints: Literal[None, "outermost", "nested"] = None
    offloads: bool = False

    @property
    def is_exact(self) -> bool:
        return not self.stage.startswith("inexact")

    @property
    def changes_model(self) -> bool:
        """Whether activations are recomputed or offloaded."""
        return bool(self.checkpoints or self.chunk_size or self.offloads)

    @property
    def strategy(self) -> Strategy:
        if not self.is_exact:
            return "inexact"
        if self.offloads or self.checkpoints:
            return "offload" if self.offloads else "checkpoint"
        return "chunk" if self.chunk_size else "accumulate" if self.micro_batch_size else "whole"

    def rows_at_once(self, batch: Batch) -> int:
        size = self.micro_batch_size or (None if self.checkpoints else self.chunk_size)
        return max(batch.sizes(size)) if size else batch.rows


WHOLE = Plan()


def plans_for(
    step: Step, batch: Batch, analysis: Analysis, checkpoint_depth: int, *, may_accumulate: bool, may_be_inexact: bool
) -> list[Plan]:
    sizes, plans = batch.halvings()[1:], [WHOLE]
    base = Plan(micro_batch_size=sizes[-1] if may_accumulate and sizes else None)
    if may_accumulate:
        plans += [Plan(micro_batch_size=size) for size in sizes]
    elif step.model.ranks_sharing_a_batch == 1 and analysis.chunkable():  # chunks would repeat their collectives
        plans += [Plan("chunk", chunk_size=size) for size in _chunk_sizes(sizes, batch, analysis)]
    savings = []
    if step.is_training and checkpoint_depth:
        savings.append(base._replace(stage="checkpoint", checkpoints="outermost"))
        chunk_size = sizes[: _CHUNKS_WHEN_NESTED.bit_length() - 1][-1] if plans[-1].chunk_size else None
        if checkpoint_depth > 1 or chunk_size:
            savings.append(base._replace(stage="nested", checkpoints="nested", chunk_size=chunk_size))
    if step.is_training and step.model.device.type != "cpu":
        savings.append([base, *savings][-1]._replace(stage="offload", offloads=True))
    plans += savings
    if may_be_inexact and not may_accumulate and sizes and analysis.row_numbers is None:
        plans += [Plan("inexact", size) for size in sizes]
        plans += [
            each._replace(stage="inexact nested", micro_batch_size=sizes[-1], chunk_size=None) for each in savings[-1:]
        ]
    return plans


def _chunk_sizes(sizes: list[int], batch: Batch, analysis: Analysis) -> Iterator[int]:
    """Down to the first whose memory is negligible beside the rest of the step. Each halving doubles the calls."""
    for size in sizes:
        yield size
        if 0 < size * analysis.bytes_in_chunk(1) < _NEGLIGIBLE_SHARE * analysis.bytes_outside_chunks(batch.rows):
            return


@contextmanager
def applied(plan: Plan, step: Step, batch: Batch, analysis: Analysis, state: SavedState) -> Iterator[None]:
    """Change the model as the plan says, for one attempt."""
    recompute = Recompute(
        state.changing, is_checked=True, is_sharded=state.model.is_sharded, in_place_blocks=step.in_place_blocks
    )
    with ExitStack() as stack:
        # Compiled code would not see the changes, or would be compiled again for each.
        if plan.changes_model or analysis.runs_eagerly or has_cuda_graphs(state.model.device):
            stack.enter_context(uncompiled())
        if plan.offloads:
            stack.enter_context(offload_activations())
        if plan.checkpoints:
            models = state.inventory.outermost_modules()
            stack.enter_context(checkpointed(models, recompute, is_nested=plan.checkpoints == "nested"))
        if plan.chunk_size:
            stack.enter_context(chunked(analysis, batch, plan.chunk_size, recompute, state))
        yield
