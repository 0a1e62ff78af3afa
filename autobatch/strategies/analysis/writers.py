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
from autobatch.strategies.analysis.runs import Run, Runner


def draws_outside_torch(runner: Runner, batch: Batch, run: Run) -> bool:
    """Whether the step draws from a generator of Python or NumPy. Another thread would not move it alike twice."""
    moved, is_fake = run.positions_outside_torch, run.trace.runner.is_fake
    return moved is not None and runner.run(batch, is_fake=is_fake).positions_outside_torch == moved


def modules_that_write(
    runner: Runner, batch: Batch, state: SavedState, *, is_fake: bool, with_draws: bool
) -> list[nn.Module]:
    """If earlier runs have changed a variable, object, array or generator, one more shows in which calls they do."""
    positions = state.inventory.generators.positions_outside_torch if with_draws else bytes
    changed = [*state.variables.holders_of_results(), *(state.objects.changed() if state.objects else ())]
    found: list[nn.Module] = []
    before: dict[nn.Module, tuple[SavedVariables, SavedArrays, bytes]] = {}

    def enter(module: nn.Module, _: object) -> None:
        arrays = SavedArrays(filter(is_ndarray, changed))
        before[module] = SavedVariables(changed, with_counters=True), arrays, positions()

    def leave(module: nn.Module, *_: object) -> None:
        variables, arrays, start = before[module]
        if variables.holders_of_results() or arrays.changed() or positions() != start:
            found.append(module)

    @contextmanager
    def watching() -> Iterator[None]:
        with ExitStack() as hooks:
            for module in state.inventory.own_modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(for_this_thread(enter)))
                    hooks.enter_context(module.register_forward_hook(for_this_thread(leave), prepend=True))
            yield

    if changed or with_draws:
        runner.run(batch, is_fake=is_fake, watch=watching)
    return found
