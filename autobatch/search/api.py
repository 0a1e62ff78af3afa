"""`tune` and `find_batch_size`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from autobatch.data.costliest import checked_lengths
from autobatch.distributed.model import WrappedModel
from autobatch.report import Report
from autobatch.search.stages import search
from autobatch.settings import SearchSettings
from autobatch.state.optimizers import as_optimizers
from autobatch.step.inferred import LossFunction
from autobatch.step.undecorated import UndecoratedStep


def tune(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    step: Callable[[Any], Any] | None = None,
    loss_fn: LossFunction | None = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    mode: Literal["train", "eval"] = "train",
    memory_limit: float | str | None = None,
    headroom: float = 0.05,
    start: int | None = None,
    min_batch_size: int = 1,
    max_batch_size: int | None = None,
    multiple_of: int = 1,
    objective: Literal["largest", "fastest"] = "largest",
    timing_seconds: float = 30,
    lengths: Sequence[int] | None = None,
    scan_seconds: float = 10,
    try_remedies: bool = False,
    cache: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    local: bool = False,
    accumulation_steps: int = 1,
    effective_batch_size: int | None = None,
) -> Report:
    """Find the largest batch size that fits, and return it with the evidence.

    Weights, gradients, optimizer state and random generators are left as they were, also after an error. The
    device's peak memory statistics are reset. If there is a process group, call it on every rank, or pass
    `local`.

    Args:
        model: The model, on its device and already wrapped or compiled.
        loader: A `DataLoader` of any batch size, or a list of batches. It is never iterated itself.
        step: `step(batch)`, given the batch as the loader yields it. If it returns a loss and has not run backward,
            autobatch runs backward and the update. Otherwise it is the whole step.
        loss_fn: `loss_fn(output, target)`, for `(input, target)` batches. With neither this nor `step`, the call is
            inferred from the batch.
        optimizer: One or several. With none, room is left for AdamW.
        mode: `"eval"` runs with no gradients and no optimizer.
        memory_limit: Bytes, an amount such as `"10GiB"`, or a share of the device such as `0.8`. It bounds all that
            this process's tensors hold there. The default is what the device can give now.
        headroom: The share of the limit left unused.
        start: Skip the forecast, and try this size first, then smaller ones.
        min_batch_size: The smallest size that is run or returned.
        max_batch_size: The largest.
        multiple_of: Every size that is run or returned is a multiple of this.
        objective: `"fastest"` also times the sizes that fit, and gives the smallest within 3% of the best rate.
        timing_seconds: After this long, that timing starts no further size.
        lengths: Each sample's length, which spares the scan for the costliest samples.
        scan_seconds: How long that scan may take.
        try_remedies: Also measure the sizes that checkpointing and offloading would allow. Neither stays applied.
        cache: A file in which answers are remembered. One from there is confirmed by a trial.
        progress: Whether to show progress. By default, only on a terminal.
        local: Search on this rank alone, with no collective.
        accumulation_steps: The loop accumulates this many batches, and so holds gradients during a forward pass.
        effective_batch_size: The samples in one update, over all ranks. The answer times the report's
            `accumulation_steps` times the data-parallel size equals it.

    Raises:
        NothingFitsError: The smallest size does not fit.
    """
    settings = SearchSettings.among(locals())
    whole_step = UndecoratedStep(
        WrappedModel(model), step, loss_fn=loss_fn, optimizers=as_optimizers(optimizer), is_training=mode == "train"
    )
    return search(whole_step, loader, settings, None if lengths is None else checked_lengths(lengths))


def find_batch_size(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    step: Callable[[Any], Any] | None = None,
    loss_fn: LossFunction | None = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    mode: Literal["train", "eval"] = "train",
    memory_limit: float | str | None = None,
    headroom: float = 0.05,
    start: int | None = None,
    min_batch_size: int = 1,
    max_batch_size: int | None = None,
    multiple_of: int = 1,
    objective: Literal["largest", "fastest"] = "largest",
    timing_seconds: float = 30,
    lengths: Sequence[int] | None = None,
    scan_seconds: float = 10,
    try_remedies: bool = False,
    cache: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    local: bool = False,
    accumulation_steps: int = 1,
    effective_batch_size: int | None = None,
) -> int:
    """The largest batch size that fits. The arguments are those of `tune`, which also gives the evidence."""
    return tune(**locals()).batch_size
