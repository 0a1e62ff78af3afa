"""Holding back `self.log` until a batch is done, so that pieces and failed attempts do not skew the metrics."""

from __future__ import annotations

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autobatch.guard.pieces import Piece
from autobatch.trainer.internals import shadowed


class _Entry(NamedTuple):
    piece_index: int
    hook_name: str
    name: str
    value: Any
    options: dict[str, Any]


class HeldLogs:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._option_names = list(inspect.signature(module.log).parameters)[2:]
        self._entries: list[_Entry] = []
        self._piece_index = -1
        self._rows: list[int] = []
        self._shares: list[float] = []

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Logs what was held on leaving, unless there was an error."""
        try:
            with shadowed(self._module, "log", self._hold):
                yield
            self._release()
        finally:
            self._entries = []

    def begin_attempt(self) -> None:
        self._entries, self._piece_index = [], -1

    def begin_piece(self) -> None:
        self._piece_index += 1

    def end_attempt(self, pieces: list[Piece], find_shares: Callable[[], list[float]]) -> None:
        self._rows = [0 if piece.is_padding else piece.rows for piece in pieces] if len(pieces) > 1 else []
        self._shares = find_shares() if self._rows and self._entries else []

    def discard(self) -> None:
        self._entries = []

    def _hold(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        options.update(zip(self._option_names, args, strict=False))
        if isinstance(value, Tensor) and not options.get("enable_graph"):
            value = value.detach()
        self._entries.append(_Entry(self._piece_index, self._module._current_fx_name, name, value, options))

    def _release(self) -> None:
        calls: dict[tuple[str, int], list[_Entry]] = defaultdict(list)
        seen: Counter[tuple[int, str]] = Counter()
        for entry in self._entries:
            if not self._rows or self._rows[entry.piece_index]:
                seen[entry.piece_index, entry.name] += 1
                calls[entry.name, seen[entry.piece_index, entry.name]].append(entry)
        for entries in calls.values():
            last = entries[-1]
            value, options = self._merged(entries) if len(entries) > 1 else (last.value, last.options)
            with shadowed(self._module, "_current_fx_name", last.hook_name):
                self._module.log(last.name, value, **options)

    def _merged(self, entries: list[_Entry]) -> tuple[Any, dict[str, Any]]:
        values, options = [entry.value for entry in entries], dict(entries[-1].options)
        weights = [self._shares[entry.piece_index] for entry in entries]
        counts: list[Any] = [entry.options.get("batch_size") for entry in entries]
        is_rows = counts == [self._rows[entry.piece_index] for entry in entries]
        if None not in counts and (is_rows or len(set(counts)) > 1):  # otherwise a constant, meant for the whole batch
            options["batch_size"] = sum(counts)
            weights = weights if is_rows else counts
        if isinstance(values[0], nn.Module):  # a torchmetrics object, which has added up the pieces itself
            return values[0], options
        reduction = options.get("reduce_fx", "mean")
        reduction = (reduction if isinstance(reduction, str) else reduction.__name__).lower()
        if reduction in ("sum", "max", "min"):
            return getattr(torch, reduction)(torch.stack([torch.as_tensor(value) for value in values])), options
        if not any(weights):
            return values[0], options
        terms = (value * weight for value, weight in zip(values, weights, strict=True) if weight)
        return sum(terms) / sum(weights), options
