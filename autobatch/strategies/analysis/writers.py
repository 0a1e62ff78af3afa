"""Finding the modules whose forward pass changes state outside them. In chunks they would change it many times."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from autobatch.data.micro_batches import Batch
from autobatch.patching import for_this_thread
from autobatch.state.arrays import SavedArrays, is_ndarray
from autobatch.state.saved import SavedState
from autobatch.state.variables import SavedVariables
from autobatch.strategies.analysis.runs import Runner


def modules_that_write(runner: Runner, batch: Batch, state: SavedState, *, is_fake: bool) -> list[nn.Module]:
    """If earlier runs have changed any variable, object or array, one more run shows in which calls that happens."""
    changed = [*state.variables.holders_of_results(), *(state.objects.changed() if state.objects else ())]
    found: list[nn.Module] = []
    before: dict[nn.Module, tuple[SavedVariables, SavedArrays]] = {}

    def enter(module: nn.Module, _: object) -> None:
        before[module] = SavedVariables(changed, with_counters=True), SavedArrays(filter(is_ndarray, changed))

    def leave(module: nn.Module, *_: object) -> None:
        variables, arrays = before[module]
        if variables.holders_of_results() or arrays.changed():
            found.append(module)

    @contextmanager
    def watching() -> Iterator[None]:
        with ExitStack() as hooks:
            for module in state.inventory.own_modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(for_this_thread(enter)))
                    hooks.enter_context(module.register_forward_hook(for_this_thread(leave), prepend=True))
            yield

    if changed:
        runner.run(batch, is_fake=is_fake, watch=watching)
    return found
