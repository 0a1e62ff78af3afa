"""Holding back `self.log` until a batch is done, so that micro-batches and failed attempts do not skew metrics."""

from __future__ import annotations

import inspect
from collections import Counter
from typing import Any

from torch import Tensor, nn

from autobatch.patching import patched

# By name and by how often that name was logged before: the hook's name, the value, the options, and a metric's value
# for this batch alone.
Logs = dict[tuple[str, int], dict[str, Any]]


class HeldLogs:
    """Stands in for a module's `log`, and adds each call to `entries`."""

    def __init__(self, module: Any) -> None:
        self.entries: Logs = {}
        self._module, self._option_names = module, list(inspect.signature(module.log).parameters)[2:]

    def __call__(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        options.update(zip(self._option_names, args, strict=False))
        hook = self._module._current_fx_name
        entry = {"hook": hook, "value": value.detach() if isinstance(value, Tensor) else value, "options": options}
        is_per_step = hook == "training_step" if options.get("on_step") is None else options["on_step"]
        if isinstance(value, nn.Module) and is_per_step:  # a torchmetrics object adds up its own totals, but not this
            entry["step value"] = getattr(value, "_forward_cache", None)
        self.entries[name, Counter(key[0] for key in self.entries)[name]] = entry

    def take(self) -> Logs:
        entries, self.entries = self.entries, {}
        return entries

    def release(self, entries: Logs) -> None:
        for (name, _), entry in entries.items():
            if "step value" in entry:
                entry["value"]._forward_cache = entry["step value"]
            with patched(self._module, "_current_fx_name", entry["hook"]):
                self._module.log(name, entry["value"], **entry["options"])
