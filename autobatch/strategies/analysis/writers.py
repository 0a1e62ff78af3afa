"""Finding the modules whose forward pass changes state outside them. In chunks they would change it many times."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from autobatch.data.micro_batches import Batch
from autobatch.patching import for_this_thread
from autobatch.state.saved import SavedState
from autobatch.state.snapshot import Snapshot
from autobatch.strategies.analysis.runs import Run, Runner


def draws_outside_torch(runner: Runner, batch: Batch, run: Run) -> bool:
    """Whether the step draws from a generator of Python or NumPy. Another thread would not move it alike twice."""
    moved, is_fake = run.positions_outside_torch, run.trace.runner.is_fake
    return moved is not None and runner.run(batch, is_fake=is_fake).positions_outside_torch == moved


def modules_that_write(
    runner: Runner, batch: Batch, state: SavedState, stateful: Collection[nn.Module], *, is_fake: bool, with_draws: bool
) -> list[nn.Module]:
    """If earlier runs have changed a variable, object, array or generator, one more shows in which calls they do.

    The same goes for the attributes of the `stateful` modules, which a hook on any other module may be writing.
    """
    changed = state.holders_of_results()
    watch = WriterWatch(state, changed, state.rewritten_ids(), stateful, with_draws)
    if changed or stateful or with_draws:
        runner.run(batch, is_fake=is_fake, watch=watch.watching)
    return watch.found


@dataclass
class WriterWatch:
    """Notes the modules during whose calls these holders, or the attributes of the `stateful` modules, change."""

    state: SavedState
    holders: list[object]
    long_ids: Collection[int]
    stateful: Collection[nn.Module] = ()
    with_draws: bool = False
    found: list[nn.Module] = field(default_factory=list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        inventory = self.state.inventory
        positions = inventory.generators.positions_outside_torch if self.with_draws else bytes
        before: dict[int, tuple[Snapshot, bytes]] = {}  # by id, since a metric's hash changes with its state
        latest: Snapshot | None = None

        def enter(module: nn.Module, _: object) -> None:
            nonlocal latest
            if latest is None or latest.is_outdated():  # comparing is quicker than saving
                latest = Snapshot(self.holders, self.long_ids, self.stateful)
            before[id(module)] = latest, positions()

        def leave(module: nn.Module, *_: object) -> None:
            snapshot, start = before[id(module)]
            if snapshot.is_outdated() or positions() != start:
                self.found.append(module)

        with ExitStack() as hooks:
            for module in inventory.own_modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(for_this_thread(enter)))
                    hooks.enter_context(module.register_forward_hook(for_this_thread(leave), prepend=True))
            yield
