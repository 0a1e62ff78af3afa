"""Leaving a dispatch mode while modules run in which it has nothing to see, because it slows every operator down."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from autobatch.patching import for_this_thread
from autobatch.strategies.analysis.records import Key, ModuleCall
from autobatch.strategies.analysis.trace import Trace
from autobatch.torch_internals import OperatorMode


def modules_without(trace: Trace, keys: Collection[Key]) -> list[nn.Module]:
    """The outermost modules that never ran these operators' lines. None if any code is compiled, which hooks upset."""
    if any(op.is_compiled for op in trace.ops):
        return []
    calls = {key[:2] for key in keys}
    positions = [position for position, op in enumerate(trace.ops) if op.key[:2] in calls]

    def is_clear(call: ModuleCall) -> bool:
        return call.stop is not None and not any(call.start <= position < call.stop for position in positions)

    excluded = {call.module for call in trace.calls if not is_clear(call)}
    found, stop = dict[nn.Module, None](), 0
    for call in trace.calls:
        if call.module not in excluded and stop <= call.start < (call.stop or 0):
            found[call.module], stop = None, call.stop or 0
    return list(found)


@contextmanager
def except_in(modules: Iterable[nn.Module], mode: OperatorMode) -> Iterator[None]:
    """Enter the mode, but leave it during the modules' `forward`, unless another mode has been entered since."""
    has_left: list[bool] = []  # for each call that is running

    def before(*_: object) -> None:
        has_left.append(mode.is_innermost())
        if has_left[-1]:
            entered.close()

    def after(*_: object) -> None:
        if has_left.pop():
            entered.enter_context(mode)

    with ExitStack() as hooks, ExitStack() as entered:
        for module in modules:  # innermost among the hooks, whose operators are still to be seen
            hooks.enter_context(module.register_forward_pre_hook(for_this_thread(before)))
            hooks.enter_context(module.register_forward_hook(for_this_thread(after), prepend=True))
        entered.enter_context(mode)
        yield
