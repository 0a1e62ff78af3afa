"""`memory_limit=` on a CPU, whose allocator cannot be capped: piece sizes from a measurement of each new shape."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from autobatch import forecast
from autobatch.data.costliest import extents_of
from autobatch.data.structure import tensors_in
from autobatch.forecast import Curve, Forecast
from autobatch.guard.pieces import Piece
from autobatch.guard.policy import piece_sizes
from autobatch.guard.work import Attempt, Call, Work
from autobatch.memory.cpu import CpuMemory
from autobatch.memory.storages import bytes_of
from autobatch.parallel.model import WrappedModel
from autobatch.parallel.ranks import OneRank
from autobatch.recovery.compilation import uncompiled
from autobatch.recovery.snapshot import Snapshot

_PROBE_STEPS = (0, 1, 3)
_SHAPES_KEPT = 4096


class MeasuredSizes:
    def __init__(self, model: WrappedModel, work: Work, limit_bytes: int, roots: Callable[[], list[object]]) -> None:
        self._model, self._work, self._limit_bytes, self._roots = model, work, limit_bytes, roots
        self._known: dict[object, int] = {}

    def most_rows(self, call: Call, whole: Piece, smallest: int, ranks: OneRank) -> tuple[int, bool]:
        """The most rows within the limit, and whether the model was reset to find that out."""
        shape = tuple(extents_of(whole.batch).items())
        is_new = shape not in self._known
        if is_new:
            if len(self._known) >= _SHAPES_KEPT:
                del self._known[next(iter(self._known))]
            with ranks.alone(), uncompiled():
                self._known[shape] = self._measure(call, whole, max(smallest, 2))
        return self._known[shape], is_new

    def _measure(self, call: Call, whole: Piece, first: int) -> int:
        sizes = sorted({min(first + step, whole.rows) for step in _PROBE_STEPS})
        leaves = self._work.other_leaves(call, whole.batch, OneRank())
        memory = CpuMemory()
        traces, output_bytes = {}, 0.0
        with closing(Snapshot(self._model, memory.device, [*self._roots(), leaves])) as snapshot:
            memory.take_stock([*snapshot.tensors(), *tensors_in(whole.batch)], self._limit_bytes)
            try:
                for size in sizes:
                    self._model.reset()
                    snapshot.restore()
                    with memory.measure(trace=True) as usage:
                        output_bytes = self._run_twice(call, whole, size, memory) / size
                    if usage.trace is not None:
                        traces[size] = usage.trace
            finally:
                self._model.reset()
                snapshot.restore()
                snapshot.restore_gradients()
        peaks = {size: trace.peak_bytes() for size, trace in traces.items()}
        model = forecast.fit(traces) or forecast.line_through(peaks) or Forecast([Curve(max(peaks.values()))])
        joining_bytes = 2 * output_bytes * whole.rows  # every piece's outputs, and their concatenation
        return model.largest_batch_size(self._limit_bytes - joining_bytes)

    def _run_twice(self, call: Call, whole: Piece, size: int, memory: CpuMemory) -> int:
        """Two pieces, since the second runs beside the first one's gradients. Gives the bytes of one's outputs."""
        with memory.loading():
            pieces = whole.cut(piece_sizes(whole.rows, size, 1), 1) * 2
        attempts = [pieces] if self._work.is_atomic else [[replace(piece)] for piece in pieces]
        outputs = [self._work.run(Attempt(call, each, memory, OneRank(), is_trial=True)) for each in attempts]
        self._work.finish_trial()
        return bytes_of(tensors_in(outputs)) // 2
