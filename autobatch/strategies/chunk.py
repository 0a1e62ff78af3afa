"""Chunking: a module that treats rows apart runs on a few at a time, each chunk recomputed in backward.

The loss sees the whole batch's outputs, so it may compare rows in any way. This is the idea of GradCache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import Path, leaves, map_with_paths, once_for_each_array, tensor_like
from autobatch.state.named import named_by
from autobatch.state.saved import SavedState
from autobatch.step.base import current_trial
from autobatch.strategies.analysis.chunkable import Chunking, signature_of
from autobatch.strategies.analysis.judge import Analysis
from autobatch.strategies.analysis.sites import current_site
from autobatch.strategies.errors import LongerInput, NotExact
from autobatch.strategies.forwards import replaced_forward
from autobatch.strategies.observer import Observer
from autobatch.strategies.recompute import Recompute
from autobatch.strategies.same_state import FrozenWeights, SameNumbers, SameResultsInChunks


@contextmanager
def chunked(
    analysis: Analysis, batch: Batch, chunk_size: int, recompute: Recompute, state: SavedState
) -> Iterator[None]:
    """Run the outermost chunkable modules in chunks of this many of the batch's rows."""
    modules, depth = analysis.chunkable(), 0

    def inside(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            depth -= 1

    def in_chunks(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if depth or ((trial := current_trial.get()) and trial.is_analysis):  # of a step that this one calls
            return forward(*args, **kwargs)
        given = dict(leaves((args, kwargs)))
        chunking = modules[module].get(signature_of(given))
        if chunking is None or any(given[path].shape[axis] % batch.rows for path, axis in chunking.inputs.items()):
            return forward(*args, **kwargs)
        if any(given[path].shape[axis] != length for path, axis, length in chunking.short_axes):
            if analysis.runs_longer_calls_whole:
                return forward(*args, **kwargs)
            raise LongerInput(f"{type(module).__name__} gets an input with an axis that had length 0 or 1")
        sizes, outputs = batch.sizes(chunk_size), []
        # Split once, since each slice would give its input a gradient of the whole batch's size.
        split = once_for_each_array(partial(_split, sizes))
        parts = {path: split(given[path], axis) for path, axis in chunking.inputs.items()}
        observer, inner = Observer(chunking.expected, has_wrappers=False), list(module.modules())
        named = (each for outer in named_by(inner) if isinstance(outer, nn.Module) for each in outer.modules())
        frozen = FrozenWeights(module.parameters())
        numbers, results = SameNumbers({*inner, *named}), SameResultsInChunks(state)
        first, axis = next(iter(chunking.inputs.items()))
        for index, length in enumerate(part.shape[axis] for part in parts[first]):
            own_args, own_kwargs = map_with_paths(partial(_chunk_of, parts, index), (args, kwargs))
            with numbers.explaining(), observer.watching(length, current_site()):
                outputs.append(recompute(partial(inside, forward), inner, own_args, own_kwargs))
            observer.unused.check(outputs[-1])
            frozen.check(outputs[-1])
            numbers.check()
            results.check()
        return _joined(outputs, chunking)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced_forward(module, partial(in_chunks, module, module.forward)))
        yield


def _split(sizes: list[int], tensor: Tensor, axis: int) -> list[Tensor]:
    each_row = tensor.shape[axis] // sum(sizes)
    parts = tensor.split([size * each_row for size in sizes], axis)
    # Parts along a later axis are not contiguous, which a module that calls `view` may rely on.
    return [tensor_like(tensor, part.contiguous() if tensor.is_contiguous() else part) for part in parts]


def _chunk_of(parts: dict[Path, Any], index: int, path: Path, leaf: Any) -> Any:
    return parts[path][index] if path in parts else leaf


def _joined(outputs: list[Any], chunking: Chunking) -> Any:
    each = [dict(leaves(output)) for output in outputs]
    if not all(chunking.outputs.keys() <= found.keys() for found in each):
        raise NotExact("a module returns other outputs than it did for a few rows")

    def join(path: Path, leaf: Any) -> Any:
        return torch.cat([found[path] for found in each], chunking.outputs[path]) if path in chunking.outputs else leaf

    return map_with_paths(join, outputs[0])
