"""`budget_sampler`: measuring how many rows fit at each length."""

from __future__ import annotations

import logging
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import chain, cycle, islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from autobatch.data.buckets import BUCKET_RATIO, BudgetSampler
from autobatch.data.costliest import checked_lengths, cost_of, extents_of
from autobatch.data.loaders import is_prepared
from autobatch.data.sources import check_lengths_cover, keys_of
from autobatch.distributed.coordinator import Coordinator, current_coordinator, warned_if_waiting
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError
from autobatch.search.api import tune
from autobatch.search.datasets import datasets_as_found
from autobatch.settings import Keywords
from autobatch.state.reachable import objects_near
from autobatch.state.rng import RandomGenerators

logger = logging.getLogger("autobatch")
_SCAN_SECONDS = 1.0
_ADVICE = "budget_sampler shares the batches out, so every rank must call it, also with local=True."


def budget_sampler(
    model: nn.Module,
    loader: DataLoader[Any],
    *,
    lengths: Sequence[int] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    headroom: float = 0.1,
    **search: Any,
) -> BudgetSampler:
    """A batch sampler that groups similar lengths and fills each batch as far as memory allows.

    Use it as `DataLoader(dataset, batch_sampler=sampler, collate_fn=collate_fn)`. It runs one search for each halving
    of the length. With several ranks, call it on all with the whole data set: it shares the batches out itself.

    Args:
        loader: Gives the map-style data set and the collate function.
        lengths: Each sample's length. Without them, every sample is read once.
        shuffle: Mix samples of similar length, and the order of the batches, anew in each epoch.
        seed: For that mixing. The same on every rank.
        headroom: Larger than the search's, because changing shapes fragment a GPU's memory.
        **search: Further keywords of `tune`, such as `step`, `optimizer`, `memory_limit` and `max_batch_size`.
    """
    Keywords.checked(shuffle=shuffle, seed=seed)
    if not isinstance(loader, DataLoader) or is_prepared(loader) or isinstance(loader.dataset, IterableDataset):
        raise InvalidArgumentError("budget_sampler needs a plain DataLoader over a map-style data set.")
    if loader.batch_sampler is None or not (by_key := _lengths_by_key(loader, lengths)):
        raise InvalidArgumentError("budget_sampler needs a loader that batches samples, and at least one sample.")
    coordinator = current_coordinator(_ADVICE)
    _check_same_on_all_ranks(coordinator, by_key, shuffle, seed)
    keys = sorted(by_key, key=by_key.__getitem__)
    rising = [by_key[key] for key in keys]
    rows_by_length = {}
    for length in _lengths_to_measure(rising):
        # As many samples as are this short, all of them about this long.
        count = bisect_right(rising, length)
        alike = keys[bisect_left(rising, length / BUCKET_RATIO) : count][::-1]
        shorter = keys[: bisect_left(rising, length)][-1:]  # so that there is padding, as in training
        fewest = search.get("min_batch_size", 1) + search.get("multiple_of", 1) - 1
        drawn = list(islice(chain(shorter, cycle(alike)), max(count, fewest)))
        workers = {"num_workers": loader.num_workers, "prefetch_factor": loader.prefetch_factor}
        probe = DataLoader(loader.dataset, sampler=drawn, collate_fn=loader.collate_fn, **workers)  # type: ignore[arg-type]
        rows = tune(model, probe, headroom=headroom, **{"scan_seconds": _SCAN_SECONDS, **search}).batch_size
        rows_by_length[length] = -coordinator.all_reduce_max(-rows)[0]  # with local=True, the answers may differ
    wrapped = WrappedModel(model)
    return BudgetSampler(
        by_key,
        rows_by_length,
        min_batch_size=search.get("min_batch_size", 1),
        multiple_of=search.get("multiple_of", 1),
        shuffle=shuffle,
        seed=seed,
        rank=wrapped.data_parallel_rank(),
        world_size=wrapped.data_parallel_size(),
    )


def _check_same_on_all_ranks(coordinator: Coordinator, lengths: dict[int, int], shuffle: bool, seed: int) -> None:
    """Each rank makes all the batches and takes its share, so any difference would repeat and lose samples."""
    if coordinator.world_size == 1:
        return
    values_by_problem = {
        f"have different samples ({len(lengths)} on this one). Give each the whole data set": list(lengths),
        "find different lengths. Give each the whole data set and, if samples change at random, lengths=": lengths,
        f"differ in seed or shuffle ({seed} and {shuffle} on this one). Pass the same on each": (seed, shuffle),
    }
    with warned_if_waiting(_ADVICE):
        for problem, value in values_by_problem.items():
            checksum = zlib.crc32(repr(value).encode())
            if sum(coordinator.all_reduce_max(checksum, -checksum)):
                raise InvalidArgumentError(f"budget_sampler shares the batches out itself, but the ranks {problem}.")


def _lengths_by_key(loader: DataLoader[Any], lengths: Sequence[int] | None) -> dict[int, int]:
    restore_generators = RandomGenerators([], objects_near([loader])).save()
    try:
        drawn = keys_of(loader)[0]
        keys = sorted(set(drawn))
        if len(keys) < len(drawn) or isinstance(loader.sampler, WeightedRandomSampler):
            logger.warning(
                "The loader's sampler draws some samples more often than others, but budget_sampler takes each of "
                "%d once in every epoch. To keep the proportions, repeat the samples in a Subset of the data set.",
                len(keys),
            )
        if lengths is None:
            with datasets_as_found(loader):
                return {key: cost_of(extents_of(loader.dataset[key])) for key in keys}
        checked = checked_lengths(lengths)
        check_lengths_cover(checked, loader.dataset)
        return {key: checked[key] for key in keys}
    finally:
        restore_generators()


def _lengths_to_measure(rising: list[int]) -> list[int]:
    """The longest length, then each time the shortest that is at least half the last, or else the next below it."""
    anchors = [rising[-1]]
    while anchors[-1] > rising[0]:
        half = rising[bisect_left(rising, anchors[-1] / 2)]
        anchors.append(half if half < anchors[-1] * 0.75 else rising[max(bisect_left(rising, anchors[-1] / 2) - 1, 0)])
    return anchors
