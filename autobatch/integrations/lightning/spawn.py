"""Bringing what the callback found back from the processes of `ddp_spawn` to the one that started them."""

from __future__ import annotations

from typing import Any

from autobatch.integrations.lightning.options import Options, options_by_token


def send_to_parent(trainer: Any, options: Options) -> None:
    """No hook runs in the parent, so the results travel with Lightning's own and apply themselves when unpickled."""
    launcher = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):  # only in a process that ends with this stage
        collect = launcher.get_extra_results
        launcher.get_extra_results = lambda trainer: {**collect(trainer), options.token: _Results(options)}


class _Results:
    """Updates the original of these options in the process that unpickles it."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def __reduce__(self) -> Any:
        return _receive, (self._options.token, self._options.found, self._options.policies)


def _receive(token: str, found: Any, policies: Any) -> None:
    if (options := options_by_token.get(token)) is not None:
        options.found, options.policies = found, policies
