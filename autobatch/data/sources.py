"""Drawing the costliest batch of any size from a loader, without ever iterating the loader itself."""

from __future__ import annotations

import copy
import heapq
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any, cast

from torch import Tensor
from torch.utils import data

from autobatch.data.batches import UnsplittableBatchError, layout_of
from autobatch.data.costliest import Scan, scan, spread
from autobatch.data.loaders import Proportions, is_prepared, is_shard
from autobatch.data.structure import leaves, map_leaves, map_with_paths
from autobatch.errors import InvalidArgumentError

logger = logging.getLogger("autobatch")
# The largest batch that is tried from a stream whose end the scan did not see.
STREAM_CEILING = 2**16
_KEYS_KEPT = 2**14
_SAMPLES_KEPT = 32
_WHOLE_DATA_SET = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)


@dataclass(frozen=True)
class ScanOptions:
    """How long to look for the costliest samples, or the lengths that make looking needless."""

    seconds: float
    lengths: Sequence[int] | None = None
    on_progress: Callable[[int, int | None], None] = lambda seen, total: None


class Source(ABC):
    """Gives a batch of any size up to `count`. Unless `is_count_known`, the data may hold more than that."""

    scan = Scan([], 0, is_complete=True, is_ragged=False)
    count: int
    is_count_known = True
    prefetched_batches = 0
    has_short_last_batch = False  # whether the samples that are left over make one
    # Whether the scan used up data that a second pass does not give again.
    was_consumed = False

    @abstractmethod
    def draw(self, batch_size: int) -> Any: ...


@dataclass(frozen=True)
class LoaderGroup:
    """Loaders, in any nesting of lists and dictionaries, from each of which a step gets a batch."""

    loaders: Any
    proportions: Proportions


def source_of(loader: Any, options: ScanOptions) -> Source:
    if isinstance(loader, LoaderGroup):
        return _Joint(loader, options)
    if is_prepared(loader):
        loader = loader.base_dataloader
    is_loader = isinstance(loader, data.DataLoader)
    is_mapped = is_loader and not isinstance(loader.dataset, data.IterableDataset)
    is_collated = is_loader and loader.batch_sampler is not None
    if options.lengths is not None and not (is_mapped and is_collated):
        raise InvalidArgumentError("lengths= needs a DataLoader that batches a map-style data set.")
    source: Source
    if is_collated:
        source = _Mapped(loader, options) if is_mapped else _Streamed(loader, options)
    elif is_loader:
        items = (
            (loader.dataset[key] for key in _copied(loader.sampler, loader)) if is_mapped else _stream(loader.dataset)
        )
        source = _Batched(map(loader.collate_fn, items), options)
    else:
        _check_is_batches(loader)
        source = _Batched(_stream(loader), options)
        source.was_consumed = source.is_count_known and _is_spent(loader)
    if not source.count:
        raise InvalidArgumentError("The loader is empty, so there is no batch to try. Check its data set and sampler.")
    if source.was_consumed:
        logger.warning("The search read %d samples, and the data cannot be read again. Make it anew.", source.count)
    source.has_short_last_batch = (
        is_collated and source.is_count_known and not getattr(loader.batch_sampler, "drop_last", True)
    )
    if is_loader and loader.num_workers:
        source.prefetched_batches = loader.num_workers * loader.prefetch_factor
    return source


class _Collated(Source):
    """Single samples, which the loader's collate function makes into a batch."""

    _drawn: Sequence[Any]  # handles of samples, the costliest first

    @abstractmethod
    def _batch_of(self, handles: list[Any]) -> Any: ...

    def draw(self, batch_size: int) -> Any:
        return self._batch_of(list(islice(cycle(self._drawn), batch_size)))


class _Mapped(_Collated):
    """Samples of a map-style data set."""

    def __init__(self, loader: data.DataLoader[Any], options: ScanOptions) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._keys, self.count = keys_of(loader)
        if options.lengths is not None:
            self.scan = self._rank_by(options.lengths)
        elif _is_rectangular(self._dataset):
            self.scan = Scan([], self.count, is_complete=True, is_ragged=False)
        else:
            total = len(self._keys)
            self.scan = scan(
                ((key, self._fetch_one(key)) for key in map(self._keys.__getitem__, spread(total))),
                keep=_KEYS_KEPT,
                seconds=options.seconds,
                is_spread=True,
                on_progress=lambda seen: options.on_progress(seen, total),
            )
        self._drawn = self.scan.for_trials(self._batch_of) if self.scan.is_ragged else self._keys

    def _rank_by(self, lengths: Sequence[int]) -> Scan:
        check_lengths_cover(lengths, self._dataset)
        longest = heapq.nlargest(_KEYS_KEPT, self._keys, key=lengths.__getitem__)
        shorter = (key for key in self._keys if lengths[key] < lengths[longest[0]])
        runner_up = max(shorter, key=lengths.__getitem__, default=None)
        return Scan(longest, len(self._keys), is_complete=True, is_ragged=True, runner_up=runner_up)

    def _fetch(self, keys: list[Any]) -> Any:
        fetch_all = getattr(self._dataset, "__getitems__", None)
        return fetch_all(keys) if fetch_all else [self._dataset[key] for key in keys]

    def _fetch_one(self, key: Any) -> Any:
        has_getitem = type(self._dataset).__getitem__ is not data.Dataset.__getitem__
        return self._dataset[key] if has_getitem else self._fetch([key])

    def _batch_of(self, keys: list[Any]) -> Any:
        return self._collate(self._fetch(keys))


class _Streamed(_Collated):
    """Samples of an iterable data set."""

    def __init__(self, loader: data.DataLoader[Any], options: ScanOptions) -> None:
        self._collate = loader.collate_fn
        stream = _stream(cast(Iterable[Any], loader.dataset))
        self.scan = scan(
            ((sample, sample) for sample in stream),
            keep=_SAMPLES_KEPT,
            seconds=options.seconds,
            is_spread=False,
            on_progress=lambda seen: options.on_progress(seen, None),
        )
        self.count, self.is_count_known = self.scan.seen, self.scan.is_complete
        self.was_consumed = self.is_count_known and _is_spent(loader.dataset)
        if not self.is_count_known:
            self.count = _stated_length(loader.dataset) or STREAM_CEILING
        self._drawn = self.scan.for_trials(self._batch_of)

    def _batch_of(self, samples: list[Any]) -> Any:
        # Copies, as the stream would give: they take memory, and a collate function may change them.
        return self._collate([copy.deepcopy(sample) for sample in samples])


class _Batched(Source):
    """Ready-made batches. A batch of another size repeats the rows of the one whose rows cost most."""

    def __init__(self, batches: Iterable[Any], options: ScanOptions) -> None:
        self.count = 0
        self.scan = scan(
            self._first_rows(batches),
            keep=1,
            seconds=options.seconds,
            is_spread=False,
            on_progress=lambda seen: options.on_progress(seen, None),
        )
        self.is_count_known = self.scan.is_complete
        if not self.is_count_known:
            self.count = max(self.count, STREAM_CEILING)

    def _first_rows(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        layout = None
        for batch in batches:
            try:
                layout = layout_of(batch, layout)
            except UnsplittableBatchError as error:
                raise InvalidArgumentError(
                    f"The loader's batches cannot be made larger or smaller, because {error}. "
                    "Pass a DataLoader that collates single samples."
                ) from None
            self.count += layout.rows
            if layout.rows:
                yield (batch, layout), layout.take(batch, slice(1))

    def draw(self, batch_size: int) -> Any:
        batch, layout = self.scan.costliest[0]
        return layout.take(batch, [row % layout.rows for row in range(batch_size)])


class _Joint(Source):
    """A batch from each loader of a `LoaderGroup`."""

    def __init__(self, group: LoaderGroup, options: ScanOptions) -> None:
        self._sources = map_leaves(lambda loader: source_of(loader, options), group.loaders)
        self._proportions = group.proportions
        sources = [source for _, source in leaves(self._sources)]
        self.count = min(self._proportions.size_for(path, each.count) for path, each in leaves(self._sources))
        self.is_count_known = any(source.is_count_known for source in sources)
        self.prefetched_batches = max(source.prefetched_batches for source in sources)
        self.scan = min((source.scan for source in sources), key=lambda scan: (scan.is_complete, not scan.is_ragged))

    def draw(self, batch_size: int) -> Any:
        return map_with_paths(lambda path, each: each.draw(self._proportions.rows_of(path, batch_size)), self._sources)


def check_lengths_cover(lengths: Sequence[int], dataset: object) -> None:
    if isinstance(dataset, Sized) and len(lengths) != len(dataset):
        raise InvalidArgumentError(f"lengths has {len(lengths)} entries, but the data set has {len(dataset)} samples.")


def keys_of(loader: data.DataLoader[Any]) -> tuple[Sequence[Any], int]:
    """The keys that the loader may ask its data set for, and how many it asks for in an epoch."""
    batch_sampler: Any = loader.batch_sampler
    sharers = getattr(batch_sampler, "num_processes", 1)  # Accelerate deals whole batches out to the ranks
    if is_shard(batch_sampler):
        batch_sampler = batch_sampler.batch_sampler
    is_plain = isinstance(batch_sampler, data.BatchSampler) and (
        loader.batch_size is not None or type(batch_sampler) is data.BatchSampler
    )
    sampler = batch_sampler.sampler if is_plain else batch_sampler
    dataset: Any = loader.dataset
    if type(sampler) in _WHOLE_DATA_SET:  # a later epoch may bring any sample
        whole = getattr(sampler, "data_source", getattr(sampler, "weights", dataset))
        return range(len(whole)), -(-len(sampler) // sharers)
    drawn = _copied(sampler, loader)
    bound = _stated_length(sampler) if is_plain else None
    keys = list(
        islice(drawn if is_plain else chain.from_iterable(drawn), bound or _stated_length(dataset) or STREAM_CEILING)
    )
    return keys, -(-len(keys) // sharers)


def _copied(sampler: Iterable[Any], loader: data.DataLoader[Any]) -> Iterator[Any]:
    """Iterate a copy, because a sampler may count its epochs or keep its position."""
    try:
        return iter(copy.deepcopy(sampler, {id(loader.dataset): loader.dataset}))
    except (TypeError, RuntimeError):
        return _stream(sampler)


def _stream(iterable: Iterable[Any]) -> Iterator[Any]:
    """A pass over a copy, so that the original keeps its position. One that can pass only once is refused."""
    held = [iterable, *getattr(iterable, "__dict__", {}).values()]
    if any(isinstance(thing, Iterator) for thing in held):
        raise InvalidArgumentError(
            f"This {type(iterable).__name__} is or holds a one-shot iterator, so the search would use up its data. "
            "Nothing was taken. Set some batches aside and search with those: "
            "head = list(itertools.islice(batches, 8)), then train on itertools.chain(head, batches)."
        )
    if hasattr(iterable, "state_dict"):  # it may keep its position deep inside, as Hugging Face's streams do
        with suppress(TypeError, RuntimeError):  # an open file, say
            return iter(copy.deepcopy(iterable))
    return iter(copy.copy(iterable))


def _is_spent(iterable: Any) -> bool:
    return not list(islice(_stream(iterable), 1))


def _check_is_batches(loader: object) -> None:
    is_samples = isinstance(loader, data.Dataset) or hasattr(loader, "column_names")
    if is_samples or isinstance(loader, Tensor | Mapping | str | tuple) or not isinstance(loader, Iterable):
        fix = "DataLoader(dataset)" if is_samples else "a DataLoader, or [batch] for a single batch"
        raise InvalidArgumentError(f"loader must yield batches, but it is a {type(loader).__name__}. Pass {fix}.")


def _is_rectangular(dataset: object) -> bool:
    if type(dataset) is data.Subset:
        return _is_rectangular(dataset.dataset)
    return type(dataset) in (data.TensorDataset, Tensor)


def _stated_length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None
