"""Tracing a step's allocations on fake tensors, which have shapes but take no memory."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from autobatch.distributed.model import WrappedModel
from autobatch.errors import UnsupportedError
from autobatch.memory import forecast
from autobatch.memory.counter import StorageCounter
from autobatch.memory.forecast import Forecast, Trace
from autobatch.memory.storages import dense_parts, tensors_among
from autobatch.patching import patched
from autobatch.recovery.compilation import garbage_collection_paused
from autobatch.search.observers import modules_labelled
from autobatch.strategies.analysis.sites import current_site
from autobatch.torch_internals import (
    OperatorMode,
    is_fake,
    is_fake_mode_on,
    name_of_operator,
    own_buffers_of,
    own_parameters_of,
)

# Results up to these sizes are really worked out, so that a step can branch on its masks, lengths and random draws.
_MOST_REAL_FLOATS, _MOST_REAL_INTEGERS = 2**10, 2**25
_LARGEST_CARD_BYTES, _MOST_OPERATORS = 2**38, 100_000
_NEEDS_VALUES = ("DataDependentOutputException", "DynamicOutputShapeException")


class ShapeTracer(StorageCounter):
    """Counts what a step would allocate. All that depends on a fake parameter, or is large, stays fake."""

    def __init__(self, fake_mode: Any) -> None:
        super().__init__(torch.device("cpu"))
        self._fake_mode = fake_mode
        self._owner: str | None = None

    def build(self, make: Callable[[], nn.Module]) -> nn.Module:
        """A model whose large new parameters are fake. Their initial values do not matter, so any reads as zero."""

        def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            is_read = name_of_operator(operator) == "_local_scalar_dense" and is_fake(args[0])
            return 0 if is_read else self._call(operator, args, kwargs)

        # `Module.to` would swap fake parameters, which torch refuses while their mode refers to them.
        with OperatorMode(run), patched(torch.utils, "swap_tensors", lambda old, new: setattr(old, "data", new)):
            return WrappedModel(make()).module

    def hold(self, tensors: Iterable[Tensor]) -> None:
        for storage in self._storages(list(tensors)):
            self.add(storage)

    def forecast(
        self, model: nn.Module, run: Callable[[int], None], sizes: Iterable[int], reset: Callable[[], None]
    ) -> Forecast | None:
        """`run(batch_size)` is one step, from drawing the batch to the update, and `reset()` drops what it left."""
        traces: dict[int, Trace] = {}
        for size in sizes:
            if len(traces) == 2 and _grow_in_proportion(traces):
                break
            traces[size] = self._trace(model, run, size, reset)
        return forecast.fit(traces)

    def forecast_from_peaks(
        self, model: nn.Module, run: Callable[[int], None], size: int, reset: Callable[[], None], limit_bytes: int
    ) -> Forecast | None:
        """For a step that loops over rows or chunks, and so runs other operators at each size. Doubles from `size`."""
        peaks: list[tuple[int, int]] = []
        for doubled in (size << power for power in count()):
            trace = self._trace(model, run, doubled, reset)
            peaks.append((doubled, peak := forecast.peak_of(trace)))
            # The last line is extended, which is right only once activations outweigh the rest, or no card is as large.
            may_extend = len(peaks) > 1 and peak >= min(4 * peaks[0][1], max(limit_bytes, _LARGEST_CARD_BYTES))
            if may_extend and (peak > limit_bytes or len(trace.operators) > _MOST_OPERATORS / 10):
                break
            if len(peaks) > 1 and len(trace.operators) > _MOST_OPERATORS:
                return None
        return forecast.lines_through(peaks)

    def _trace(self, model: nn.Module, run: Callable[[int], None], size: int, reset: Callable[[], None]) -> Trace:
        reset()
        gc.collect()
        self.trace = trace = Trace(self.held_bytes)
        try:
            with garbage_collection_paused(), modules_labelled(model, self.labelled), self.watch():
                run(size)
        finally:
            self.trace = None
        trace.drop_idle_operators()
        return trace

    def watch(self) -> OperatorMode:
        return OperatorMode(self._run, sees_shards=True)

    @contextmanager
    def labelled(self, owner: str) -> Iterator[None]:
        outer, self._owner = self._owner, owner
        try:
            yield
        finally:
            self._owner = outer

    def _storages(self, values: Any) -> list[UntypedStorage]:
        parts = (part for tensor in tensors_among(values) for part in dense_parts(tensor))
        return [part.untyped_storage() for part in parts]

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "prim" or (operator.is_view and name_of_operator(operator) != "lift_fresh"):
            return operator(*args, **kwargs)  # half of all calls, and none allocates
        return super()._run(operator, args, kwargs)

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.trace is not None and self._owner is not None:
            self.trace.owners[len(self.trace.operators) - 1] = self._owner
        has_fakes = any(map(is_fake, tensors_among((args, kwargs))))
        if not has_fakes and (
            operator.namespace != "aten" or operator.is_view or operator.__name__.split(".")[0].endswith("_")
        ):
            return operator(*args, **kwargs)
        try:
            with nullcontext() if is_fake_mode_on() else self._fake_mode:
                result = operator(*args, **kwargs)
        except Exception as error:
            if not has_fakes:
                return operator(*args, **kwargs)
            if type(error).__name__ not in _NEEDS_VALUES:
                raise
            raise UnsupportedError(
                f"The step needs the values of a tensor for `{name_of_operator(operator)}` at {current_site()}, "
                "and an estimate has only shapes. Give it a step without that line, or measure with autobatch.tune."
            ) from None
        return operator(*args, **kwargs) if not has_fakes and all(map(_is_small, tensors_among(result))) else result


class CudaTracer(ShapeTracer):
    """Follows CUDA's kernels where their stand-ins for fake tensors differ from them."""

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name_of_operator(operator) == "_softmax_backward_data":  # which makes a temporary of the output's size
            _held_meanwhile = super()._run(torch.ops.aten.mul.Tensor, args[:2], {})
        return super()._run(operator, args, kwargs)

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name_of_operator(operator) != "_grouped_mm":
            return super()._call(operator, args, kwargs)
        with self._fake_mode:  # its stand-in takes only bfloat16
            halves = [each.bfloat16() for each in args[:2]]
            return super()._call(operator, (*halves, *args[2:]), kwargs).to(args[0].dtype)


def _grow_in_proportion(traces: dict[int, Trace]) -> bool:
    """Whether no block of two traces grows faster than the batch. Only one that does needs a third to be fitted."""
    (small, first), (large, second) = traces.items()
    low, high = ([event.nbytes for event in trace.events if event.nbytes > 0] for trace in (first, second))
    is_alike = first.operators == second.operators and len(low) == len(high)
    return is_alike and all(after * small <= before * large for before, after in zip(low, high, strict=True))


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MOST_REAL_FLOATS if tensor.is_floating_point() else _MOST_REAL_INTEGERS)


@contextmanager
def with_fake_weights(modules: Iterable[nn.Module], fake_mode: Any, *, has_fake_buffers: bool = True) -> Iterator[None]:
    """Give these modules fake parameters and buffers for a while."""
    kinds = (own_parameters_of, own_buffers_of) if has_fake_buffers else (own_parameters_of,)
    tables = [tables_of(each) for each in modules for tables_of in kinds]
    saved = [dict(table) for table in tables]
    try:
        for table in tables:
            real = {name: each for name, each in table.items() if each is not None and not is_fake(each)}
            table.update({name: fake_mode.from_tensor(each) for name, each in real.items()})
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.update(before)
