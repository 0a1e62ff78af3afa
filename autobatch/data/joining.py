"""The last resort for joining micro-batches' outputs, where the analysis saw nothing: a guess from their shapes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from autobatch.data.metadata import concatenated
from autobatch.data.structure import Path, children, is_array, is_sequence, name_of, rebuild
from autobatch.errors import InvalidArgumentError


def join(
    outputs: Sequence[Any],
    rows: Sequence[int],
    shares: Sequence[float] | None = None,
    path: Path = (),
    *,
    is_training: bool = False,
    may_have_rows: bool = True,
) -> Any:
    """What has a row for each sample is concatenated. Floats are averaged by `shares`, integers are added up, and
    a boolean holds if it does for every micro-batch.

    An array with no rows counts as such numbers only in training, where it is for a log and not worth ending the run.
    """
    first = outputs[0]
    if len(outputs) == 1:
        return first
    shares = shares or [count / sum(rows) for count in rows]
    if isinstance(first, Tensor) and first.is_nested:  # `torch.cat` cannot join these along their rows
        return torch.nested.as_nested_tensor([row for each in outputs for row in each.unbind()], layout=first.layout)
    if is_array(first) and first.ndim:
        if may_have_rows and (axis := _row_axis(outputs, rows)) is not None:
            return _concatenate(outputs, rows, axis, path)
        if _are_one_array(outputs):
            return first
        shapes = [tuple(output.shape) for output in outputs]
        if len(set(shapes)) > 1 or not (is_training or math.prod(first.shape) == 1):
            raise _cannot_join(path, f"has no dimension for the rows: {list(rows)} rows gave shapes {shapes}")
    if is_array(first) or isinstance(first, int | float):
        return _combine_numbers(outputs, shares)
    if is_sequence(first) and _holds_samples(outputs, rows):
        return type(first)(chain.from_iterable(outputs))
    if (entries := children(first)) is not None:
        each = [children(output) or {} for output in outputs]
        if all(other.keys() == entries.keys() for other in each):
            join_entry = functools.partial(join, rows=rows, shares=shares, is_training=is_training)
            return rebuild(first, {key: join_entry([one[key] for one in each], path=(*path, key)) for key in entries})
    elif all(output is first or are_equal(output, first) for output in outputs):
        return first
    elif type(first).__module__.startswith("transformers.") and "Cache" in type(first).__name__:
        return None  # keys and values for the next token, which Hugging Face models add unasked
    raise _cannot_join(path, f"is a {type(first).__name__} that differs between micro-batches")


def are_equal(a: object, b: object) -> bool:
    try:
        return bool(a == b)
    except Exception:  # an object that compares the tensors or arrays in it, as a DataFrame does
        return False


def _holds_samples(outputs: Sequence[Any], rows: Sequence[int]) -> bool:
    if [len(output) for output in outputs] != list(rows):
        return False
    # Two tensors from micro-batches of two rows look like samples, unless each of them has those rows itself.
    return len(set(rows)) > 1 or not any(
        all(is_array(item) and item.ndim and len(item) == rows[0] for item in column)
        for column in zip(*outputs, strict=True)
    )


def _combine_numbers(outputs: Sequence[Any], shares: Sequence[float]) -> Any:
    first = outputs[0]
    kind = str(getattr(first, "dtype", type(first)))
    if "bool" in kind:
        return functools.reduce(operator.and_, outputs)
    if "int" in kind:
        return sum(outputs[1:], first)
    terms = [output * share for output, share in zip(outputs, shares, strict=True) if share]
    return sum(terms[1:], terms[0])


def _row_axis(outputs: Sequence[Any], rows: Sequence[int]) -> int | None:
    """The first axis that has the rows or, failing that, 0 if it has equally many items for each."""
    shapes = [tuple(output.shape) for output in outputs]
    for axis in range(outputs[0].ndim):
        if [shape[axis : axis + 1] for shape in shapes] == [(count,) for count in rows]:
            return axis
    items = shapes[0][0] // rows[0]
    is_multiple = [shape[:1] for shape in shapes] == [(items * count,) for count in rows]
    return 0 if is_multiple and not _are_one_array(outputs) else None


def _are_one_array(outputs: Sequence[Any]) -> bool:
    first = outputs[0]
    return all(output.shape == first.shape and bool((output == first).all()) for output in outputs)


def _concatenate(outputs: Sequence[Any], rows: Sequence[int], axis: int, path: Path) -> Any:
    shapes = [tuple(output.shape) for output in outputs]
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        raise _cannot_join(path, f"differs in more than its rows: the micro-batches gave shapes {shapes}")
    if isinstance(outputs[0], Tensor):
        return concatenated(outputs, rows, axis)
    import numpy

    return numpy.concatenate(outputs, axis)


def _cannot_join(path: Path, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The outputs of the micro-batches cannot be joined, because {name_of(path, 'output')} {problem}. "
        "Pad it, return a list with an item for each row, or give infer_step a pad_value= or join=."
    )
