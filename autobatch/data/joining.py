"""The last resort for joining micro-batches' outputs, where the analysis saw nothing: a guess from their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from autobatch.data.metadata import concatenated
from autobatch.data.structure import Path, children, is_array, is_sequence, name_of, rebuild
from autobatch.errors import InvalidArgumentError


def join(outputs: Sequence[Any], rows: Sequence[int], shares: Sequence[float] | None = None, path: Path = ()) -> Any:
    """What has a row for each sample is concatenated. Floats are averaged by `shares`, integers are added up, and
    a boolean holds if it does for every micro-batch."""
    first = outputs[0]
    if len(outputs) == 1:
        return first
    shares = shares or [count / sum(rows) for count in rows]
    if is_array(first) and first.ndim:
        return _concatenate(outputs, rows, path)
    if is_array(first) or isinstance(first, int | float):
        return _combine_numbers(outputs, shares)
    if is_sequence(first) and _holds_samples(outputs, rows):
        return type(first)(chain.from_iterable(outputs))
    if (entries := children(first)) is not None:
        each = [children(output) or {} for output in outputs]
        if all(other.keys() == entries.keys() for other in each):
            return rebuild(
                first, {key: join([one[key] for one in each], rows, shares, (*path, key)) for key in entries}
            )
    elif all(output is first or are_equal(output, first) for output in outputs):
        return first
    elif type(first).__module__.startswith("transformers.") and "Cache" in type(first).__name__:
        return None  # keys and values for the next token, which Hugging Face models add unasked
    raise _cannot_join(path, f"is a {type(first).__name__} that differs between micro-batches")


def are_equal(a: object, b: object) -> bool:
    try:
        return bool(a == b)
    except (RuntimeError, ValueError):  # an object that compares the tensors or arrays in it, as a DataFrame does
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
        return next((output for output in outputs if not output), first)
    if "int" in kind:
        return sum(outputs[1:], first)
    terms = [output * share for output, share in zip(outputs, shares, strict=True) if share]
    return sum(terms[1:], terms[0])


def _concatenate(outputs: Sequence[Any], rows: Sequence[int], path: Path) -> Any:
    first = outputs[0]
    if isinstance(first, Tensor) and first.is_nested:  # `torch.cat` cannot join these along their rows
        return torch.nested.as_nested_tensor([row for each in outputs for row in each.unbind()], layout=first.layout)
    shapes = [tuple(output.shape) for output in outputs]
    has_rows = [
        axis for axis in range(first.ndim) if [shape[axis : axis + 1] for shape in shapes] == [(n,) for n in rows]
    ]
    if not has_rows and len(set(shapes)) == 1 and all(bool((output == first).all()) for output in outputs):
        return first
    axis = has_rows[0] if has_rows else 0
    is_multiple = all(shape[0] * rows[0] == shapes[0][0] * count for shape, count in zip(shapes, rows, strict=True))
    if not has_rows and not (is_multiple and shapes[0][0] % rows[0] == 0):
        raise _cannot_join(path, f"has no dimension for the rows: {list(rows)} rows gave shapes {shapes}")
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        raise _cannot_join(path, f"differs in more than its rows: the micro-batches gave shapes {shapes}")
    if isinstance(first, Tensor):
        return concatenated(outputs, rows, axis)
    import numpy

    return numpy.concatenate(outputs, axis)


def _cannot_join(path: Path, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The outputs of the micro-batches cannot be joined, because {name_of(path, 'output')} {problem}. "
        "Pad it, return a list with an item for each row, or give infer_step a pad_value= or join=."
    )
