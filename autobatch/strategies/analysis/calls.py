"""A trace as the calls that each place in the code makes, in a form that runs of any size can be compared in."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from torch import nn

from autobatch.strategies.analysis.fingerprints import Fingerprint
from autobatch.strategies.analysis.records import ModuleCall, Ref
from autobatch.strategies.analysis.sites import Site
from autobatch.strategies.analysis.trace import Trace


class Call(NamedTuple):
    """The `numbers` may be in proportion to the rows. The `rest`, such as where tensors come from, may not change."""

    name: str
    numbers: list[Any]
    rest: list[Any]
    function: Call | None = None  # the torch function, if this is its first operator


class Handover(NamedTuple):
    """Where a module, or with None the step, hands tensors on without running an operator."""

    module: nn.Module | None
    verb: str

    def __str__(self) -> str:
        return f"what {'the step' if self.module is None else type(self.module).__name__} {self.verb}"


Place = Site | Handover


def calls_by_place(trace: Trace, irregular: Collection[Site]) -> dict[Place, list[Call]]:
    """The operators of an `irregular` line differ between the runs, so its results are known only by that line."""
    origins = dict(trace.tensors.sources)
    for op in trace.ops:
        for index, ref in enumerate(op.outputs):
            origins[ref.id] = op.key[0] if op.key[0] in irregular else (op.key, index)

    def origins_within(call: ModuleCall | None) -> Mapping[int, object]:
        """A module is not to blame for which tensors it is given."""
        inputs = call.inputs.items() if call else ()
        return ChainMap({leaf.id: path for path, leaf in inputs if isinstance(leaf, Ref)}, origins)

    calls: dict[Place, list[Call]] = defaultdict(list)
    handovers: dict[Place, list[Call]] = defaultdict(list)
    origins_at: list[Mapping[int, object]] = [origins] * len(trace.ops)
    for call in trace.calls:  # an outer one comes before those within it
        own, stop = origins_within(call), len(trace.ops) if call.stop is None else call.stop
        origins_at[call.start : stop] = [own] * (stop - call.start)
        given = _call_of("call", call.inputs.values(), origins_within(call.parent))
        handovers[Handover(call.parent.module if call.parent else None, "passes to a module")].append(given)
        if call.stop is not None:
            handovers[Handover(call.module, "returns")].append(_call_of("return", call.outputs.values(), own))
    if trace.returned:
        handovers[Handover(None, "returns")].append(_call_of("return", trace.returned, origins))
    for op, known in zip(trace.ops, origins_at, strict=True):
        if not (op.key[0].is_harmless or op.is_wrappers_own or op.is_for_show):
            made = _call_of(op.name, [*op.arguments.values(), *op.outputs, op.fingerprint], known)
            function = _call_of("function", op.function, known) if op.function else None
            calls[op.key[0]].append(made._replace(function=function))
    return calls | handovers


def _call_of(name: str, values: Iterable[Any], origins: Mapping[int, object]) -> Call:
    call = Call(name, [], [name])
    for value in chain.from_iterable(each if isinstance(each, list) else [each] for each in values):
        if isinstance(value, Ref):
            call.numbers.extend(value.shape)
            call.rest.append((origins.get(value.id), len(value.shape), value.dtype, value.requires_grad))
        elif isinstance(value, Fingerprint):
            call.numbers.extend(value)
            call.rest.append(Fingerprint)
        elif isinstance(value, int | float) and value == value:  # NaN would not equal itself
            call.numbers.append(value)
            call.rest.append("a number")
        else:
            call.rest.append(repr(value) if isinstance(value, float | complex | str) else type(value))
    return call
