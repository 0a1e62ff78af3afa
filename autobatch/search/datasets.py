"""What reading samples changes in a data set. The search reads them in this process, where training may not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from autobatch.data.sources import LoaderGroup
from autobatch.data.structure import leaves
from autobatch.state.objects import is_followed
from autobatch.state.reachable import objects_near
from autobatch.state.variables import SavedVariables


@contextmanager
def datasets_as_found(loader: Any) -> Iterator[None]:
    """Undo what only workers were meant to do, such as opening a file that forked ones would then all share.

    If an object was replaced it may have been closed, so then everything stays as it is.
    """
    saved = [
        SavedVariables(_held_by([each.dataset, each.collate_fn])) for each in loaders_in(loader) if each.num_workers
    ]
    try:
        yield
    finally:
        for each in saved:
            if not each.has_lost_an_object():
                each.restore(only_results=False)


def saved_data(starts: list[object], others: list[object]) -> SavedVariables:
    """Data sets or samplers with what they hold, and `others` without, however long their lists are."""
    return SavedVariables.in_full([*others, *_held_by(starts)])


def loaders_in(loader: Any) -> list[DataLoader[Any]]:
    loaders = [each for _, each in leaves(loader.loaders)] if isinstance(loader, LoaderGroup) else [loader]
    return [each for each in loaders if isinstance(each, DataLoader)]


def _held_by(starts: list[object]) -> list[object]:
    """A data set may wrap others, as `Subset` does, so the search for objects begins anew at each."""
    found: dict[int, object] = {}
    while near := {id(each): each for each in objects_near(starts, is_shallow=True) if id(each) not in found}:
        found |= near
        starts = [each for each in near.values() if isinstance(each, Dataset)]
    return [each for each in found.values() if is_followed(each) or isinstance(each, Dataset | Sampler)]
