"""Running one batch size from the user's own state, and going back to that state."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from autobatch.data.sources import Source
from autobatch.data.structure import tensors_in
from autobatch.memory.device import DeviceMemory, Usage
from autobatch.memory.storages import bytes_of, local_bytes
from autobatch.parallel.model import WrappedModel
from autobatch.recovery.cleanup import clean_up
from autobatch.recovery.compilation import uncompiled
from autobatch.recovery.snapshot import Snapshot
from autobatch.search.controller import Request
from autobatch.search.workload import Workload


@dataclass
class Measurement:
    request: Request
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0


class TrialRunner:
    def __init__(
        self, model: WrappedModel, memory: DeviceMemory, workload: Workload, source: Source, snapshot: Snapshot
    ) -> None:
        self.model, self.memory, self.workload, self.source, self.snapshot = model, memory, workload, source, snapshot
        self.optimizer_bytes = 0
        self.sample_bytes = 0.0

    def run(self, measurement: Measurement, budget_bytes: int | None) -> None:
        """Fills in the measurement, also when the trial raises. Follow it with `rewind`."""
        batch_size, is_probe = measurement.request
        # The second step runs beside the state that the first made. A forecast can add that up; fragmentation cannot.
        steps = 1 if is_probe and not self.memory.fragments else 2
        began = time.perf_counter()
        try:
            with ExitStack() as stack:
                if is_probe:
                    stack.enter_context(uncompiled())
                stack.enter_context(self.memory.capped(budget_bytes))
                measurement.usage = stack.enter_context(self.memory.measure(trace=is_probe))
                self._steps(batch_size, steps)
        finally:
            measurement.seconds = time.perf_counter() - began

    def _steps(self, batch_size: int, steps: int) -> None:
        if self.memory.device.type == "cpu":
            self.model.reset()  # allocates DDP's buckets, which no census of tensors can see, inside the measurement
        self.workload.begin()
        batch = None
        for _ in range(2 - steps):  # a loop draws each batch while it still holds the last
            batch = self._draw(batch_size)
        for _ in range(steps):
            batch = self._draw(batch_size)
            self.workload.run(batch)
        self.sample_bytes = local_bytes(tensors_in(batch), torch.device("cpu")) / batch_size
        states = [optimizer.state for optimizer in (*self.snapshot.optimizers, *self.workload.own_optimizers)]
        self.optimizer_bytes = bytes_of(tensors_in([list(state.values()) for state in states]), self.memory.device)
        for parameter in self.snapshot.parameters():
            parameter.grad = None

    def _draw(self, batch_size: int) -> object:
        with self.memory.loading():
            return self.source.draw(batch_size)

    def rewind(self, *, after_failure: bool) -> None:
        self.workload.own_optimizers = []
        if after_failure:
            clean_up(self.model, self.snapshot.parameters(), self.memory)
        else:
            self.model.reset()
        self.snapshot.restore()
        self.memory.rewind()
