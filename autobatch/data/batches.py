"""Which entries of a batch have a row for each sample, and taking some of those rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from autobatch.data.structure import Path, children, is_array, is_sequence, name_of, rebuild, select_rows
from autobatch.errors import InvalidArgumentError

# A list of like tensors that is longer than this holds samples, not fields, unless other entries say otherwise.
_MOST_FIELDS = 4


class UnsplittableBatchError(InvalidArgumentError):
    """A batch's rows cannot be found. The text is a clause, which the caller puts in a sentence."""


@dataclass(frozen=True)
class Layout:
    """How many rows a batch has, and the paths of the entries that hold them."""

    rows: int
    per_row: frozenset[Path]
    field_lists: frozenset[Path]

    def take(self, batch: Any, rows: slice | list[int], path: Path = ()) -> Any:
        """The batch with only these rows. A slice of a tensor is a view."""
        if path in self.per_row:
            return select_rows(batch, rows)
        if (entries := children(batch)) is None:
            return batch
        return rebuild(batch, {key: self.take(child, rows, (*path, key)) for key, child in entries.items()})


class _Entry(NamedTuple):
    """An entry of a batch that may have a row for each sample."""

    path: Path
    value: Any
    length: int
    # Of a list that could hold either samples or fields: the rows that it has if they are fields.
    rows_as_fields: int | None = None
    # A list of strings or numbers may be a setting that all rows share.
    may_be_shared: bool = False


def layout_of(batch: Any, earlier: Layout | None = None) -> Layout:
    """Raises rather than guess. An `earlier` batch's layout settles what only this one's size leaves open."""
    entries = list(_entries(batch, (), earlier))
    if not entries:
        raise UnsplittableBatchError(f"the batch, a {type(batch).__name__}, has no tensor or list with rows")
    reference, rows = _rows(entries)
    per_row: set[Path] = set()
    field_lists = set(earlier.field_lists if earlier else ())
    while entries:
        entry = entries.pop()
        if entry.rows_as_fields == rows and (entry.length != rows or rows == 1 or _holds_fields(entry, reference)):
            field_lists.add(entry.path)
            entries += [inner for i, item in enumerate(entry.value) for inner in _entries(item, (*entry.path, i), None)]
        elif entry.length == rows:
            if not (entry.may_be_shared and earlier and earlier.rows != rows and entry.path not in earlier.per_row):
                per_row.add(entry.path)
        elif not entry.may_be_shared and not (entry.length == 1 and is_array(entry.value)):
            raise UnsplittableBatchError(
                f"{name_of(entry.path)} has {entry.length} rows, but {name_of(reference.path)} has {rows}"
            )
    return Layout(rows, frozenset(per_row), frozenset(field_lists))


def _rows(entries: list[_Entry]) -> tuple[_Entry, int]:
    """The entry that says best how many rows there are, and its answer."""
    certain = [entry for entry in entries if entry.rows_as_fields is None]
    for candidates in (
        [entry for entry in certain if not entry.may_be_shared and entry.length != 1],
        [entry for entry in certain if not entry.may_be_shared],
        certain,
    ):
        if candidates:
            return candidates[0], candidates[0].length
    first = entries[0]
    shared = set.intersection(*({entry.length, entry.rows_as_fields or 0} for entry in entries))
    if len(shared) == 1:
        return first, shared.pop()
    return first, (first.rows_as_fields or 0) if first.length <= _MOST_FIELDS else first.length


def _holds_fields(entry: _Entry, reference: _Entry) -> bool:
    """Decide for a list that is as long as each of its items."""
    if entry is reference:
        return entry.length <= _MOST_FIELDS
    raise UnsplittableBatchError(
        f"{name_of(entry.path)} holds {entry.length} items of {entry.length} rows each, so it could be a list of "
        "samples or a list of fields"
    )


def _entries(node: Any, path: Path, earlier: Layout | None) -> Iterator[_Entry]:
    if is_array(node):
        if isinstance(node, Tensor) and (node.is_nested or "sparse" in str(node.layout)):
            raise UnsplittableBatchError(f"{name_of(path)} is a nested or sparse tensor")
        if node.ndim:
            yield _Entry(path, node, len(node))
    elif (items := children(node)) is None:
        if hasattr(node, "to") and not isinstance(node, nn.Module):
            raise UnsplittableBatchError(f"{name_of(path)} is a {type(node).__name__}, whose rows are not known")
    elif not _may_hold_samples(node, path) or (earlier and path in earlier.field_lists):
        for key, child in items.items():
            yield from _entries(child, (*path, key), earlier)
    elif not is_array(node[0]) and children(node[0]) is None:
        yield _Entry(path, node, len(node), may_be_shared=not hasattr(node[0], "to"))
    elif earlier and path in earlier.per_row:
        yield _Entry(path, node, len(node))
    else:
        lengths = {length for item in node for length in _first_lengths(item)}
        yield _Entry(path, node, len(node), lengths.pop() if len(lengths) == 1 else None)


def _may_hold_samples(node: Any, path: Path) -> bool:
    if not is_sequence(node) or not node or (not path and isinstance(node, tuple) and not isinstance(node[0], str)):
        return False
    return len({_kind(item) for item in node if item is not None}) == 1 and (node[0] is not None)


def _kind(item: Any) -> object:
    if is_array(item):
        return item.dtype, item.ndim
    if isinstance(item, int | float):
        return float
    if is_sequence(item):
        return list, next((_kind(inner) for inner in item), float)
    return type(item), tuple(children(item) or ())


def _first_lengths(node: Any) -> Iterator[int]:
    if is_sequence(node) or (is_array(node) and node.ndim):
        yield len(node)
    else:
        for child in (children(node) or {}).values():
            yield from _first_lengths(child)
