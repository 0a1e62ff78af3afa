"""Holding back `self.log` until a batch is done, so that micro-batches and failed attempts do not skew metrics."""

from __future__ import annotations

import inspect
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autobatch.patching import patched


class Entry(NamedTuple):
    """One call of `self.log`."""

    hook_name: str
    name: str
    value: Any
    options: dict[str, Any]


class HeldLogs:
    """Stands in for a module's `log`, and adds each call to `entries`."""

    def __init__(self, module: Any) -> None:
        self.entries: list[Entry] = []
        self._module, self._option_names = module, list(inspect.signature(module.log).parameters)[2:]

    def __call__(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        options.update(zip(self._option_names, args, strict=False))
        if isinstance(value, Tensor) and not options.get("enable_graph"):
            value = value.detach()
        self.entries.append(Entry(self._module._current_fx_name, name, value, options))

    def release(self, entries: list[Entry]) -> None:
        self.entries = []
        for hook_name, name, value, options in entries:
            with patched(self._module, "_current_fx_name", hook_name):
                self._module.log(name, value, **options)


def merge(logs: list[list[Entry]], rows: list[int], shares: list[float]) -> list[Entry]:
    """The calls that the whole batch would have made, from those of its micro-batches."""
    calls: dict[tuple[str, int], dict[int, Entry]] = defaultdict(dict)
    for index, entries in enumerate(logs):
        seen: Counter[str] = Counter()
        for entry in entries:
            seen[entry.name] += 1
            calls[entry.name, seen[entry.name]][index] = entry
    merged = []
    for by_index in calls.values():
        entries = list(by_index.values())
        value, options = _merged(entries, [rows[i] for i in by_index], [shares[i] for i in by_index])
        merged.append(Entry(entries[-1].hook_name, entries[-1].name, value, options))
    return merged


def _merged(entries: list[Entry], rows: list[int], weights: list[float]) -> tuple[Any, dict[str, Any]]:
    values, options = [entry.value for entry in entries], dict(entries[-1].options)
    counts: list[Any] = [entry.options.get("batch_size") for entry in entries]
    if None not in counts and (counts == rows or len(set(counts)) > 1):  # otherwise a constant, for the whole batch
        options["batch_size"] = sum(counts)
        weights = weights if counts == rows else counts
    if isinstance(values[0], nn.Module):  # a torchmetrics object, which has added up the micro-batches itself
        return values[0], options
    reduction = options.get("reduce_fx", "mean")
    reduction = (reduction if isinstance(reduction, str) else reduction.__name__).lower()
    if reduction in ("sum", "max", "min"):
        return getattr(torch, reduction)(torch.stack([torch.as_tensor(value) for value in values])), options
    if not any(weights):
        return values[0], options
    terms = (value * weight for value, weight in zip(values, weights, strict=True) if weight)
    return sum(terms) / sum(weights), options
