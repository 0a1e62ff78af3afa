"""A batch sampler that groups similar lengths, with fewer rows where they are long."""

from __future__ import annotations

import math
import random
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from torch.utils.data import Sampler

from autobatch.data.loaders import is_shard
from autobatch.errors import InvalidArgumentError

# Samples whose lengths are within this ratio are mixed freely, so that batches differ from epoch to epoch.
BUCKET_RATIO = 1.1


class BudgetSampler(Sampler[list[int]]):
    """Yields this rank's batches. Each epoch has every sample once, and the same number of batches on every rank.

    Each pass is a new epoch, unless `set_epoch` is used to say which it is.
    """

    def __init__(
        self,
        lengths: Mapping[int, int],
        rows_by_length: Mapping[int, int],
        *,
        min_batch_size: int = 1,
        multiple_of: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.rows_by_length = dict(sorted(rows_by_length.items()))
        self._shuffle, self._seed, self._rank, self._world_size = shuffle, seed, rank, world_size
        self._multiple_of, self._epoch, self._is_epoch_given = multiple_of, 0, False
        buckets: dict[int, list[int]] = {}
        for key in sorted(lengths, key=lengths.__getitem__, reverse=True):
            buckets.setdefault(bucket_of(lengths[key]), []).append(key)
        self._buckets = list(buckets.values())
        longest = [lengths[bucket[0]] for bucket in self._buckets for _ in bucket]
        self._sizes = _evened(self._fill(longest), world_size, min_batch_size)

    def _rows_for(self, length: int) -> int:
        """Memory for a row grows at least as fast as its length, so a line between two measurements errs safely."""
        measured = list(self.rows_by_length)
        index = bisect_left(measured, length)
        above = measured[index]
        if index == 0 or above == length:
            return self.rows_by_length[above]
        below = measured[index - 1]
        share = (length - below) / (above - below)
        rows = int(1 / ((1 - share) / self.rows_by_length[below] + share / self.rows_by_length[above]))
        return max(rows - rows % self._multiple_of, min(self.rows_by_length[below], self.rows_by_length[above]))

    def _fill(self, longest: Sequence[int]) -> list[int]:
        sizes, position = [], 0
        while position < len(longest):
            sizes.append(min(self._rows_for(longest[position]), len(longest) - position))
            position += sizes[-1]
        return sizes

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._is_epoch_given = epoch, True

    def __len__(self) -> int:
        return len(range(len(self._sizes))[self._share()])

    def __iter__(self) -> Iterator[list[int]]:
        share = self._share()
        chance = random.Random(f"{self._seed}/{self._epoch}")
        self._epoch += not self._is_epoch_given
        keys = [key for each in self._buckets for key in (chance.sample(each, len(each)) if self._shuffle else each)]
        batches = [keys[start:stop] for start, stop in pairwise(accumulate(self._sizes, initial=0))]
        if self._shuffle:
            chance.shuffle(batches)
        yield from batches[share]

    def _share(self) -> slice:
        """This rank's, unless the caller is Accelerate's wrapper, which takes the rank's share of what it is given."""
        caller = sys._getframe(2)
        # Reading a frame's variables keeps their values alive, so those of the user's loop are not read.
        if caller.f_globals.get("__name__") == "accelerate.data_loader" and is_shard(caller.f_locals.get("self")):
            return slice(None)
        return slice(self._rank, None, self._world_size)


def bucket_of(length: int) -> int:
    return math.ceil(math.log(max(length, 1), BUCKET_RATIO))


def _evened(sizes: list[int], world_size: int, smallest: int) -> list[int]:
    """Halve batches until the ranks can have equally many. Rows only ever move towards shorter samples."""
    if len(sizes) > 1 and sizes[-1] < smallest and sizes[-2] + sizes[-1] >= 2 * smallest:
        sizes[-2:] = sizes[-2] + sizes[-1] - smallest, smallest
    while len(sizes) % world_size:
        index = sizes.index(max(sizes))
        if sizes[index] < 2 * smallest:
            raise InvalidArgumentError(
                f"{sum(sizes)} samples make {len(sizes)} batches that are too small to halve, and {world_size} ranks "
                "cannot share them equally without repeating samples. Drop a few samples, or use fewer ranks."
            )
        sizes[index : index + 1] = -(-sizes[index] // 2), sizes[index] // 2
    return sizes
