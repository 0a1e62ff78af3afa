"""What the analysis saw a pass run, in the terms in which real micro-batches and chunks are compared with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from autobatch.strategies.analysis import operators
from autobatch.strategies.analysis.pair import SHAPE_ARGUMENTS
from autobatch.strategies.analysis.records import Key, Op, Ref
from autobatch.strategies.analysis.sites import Site
from autobatch.strategies.analysis.trace import MOST_CONSTANTS, Trace
from autobatch.strategies.analysis.values import SHARED, Kind, Value

# Whether these run at all depends on strides and on the number of rows, and they compute nothing.
MOVES = operators.COPIES | operators.RESHAPES | operators.PERMUTATIONS | operators.UNINITIALIZED
MOVES |= {"slice", "select", "expand", "cat", "unbind", "as_strided", "set", "export", "written through a view"}
MOVES |= operators.WAITS | {"_c10d_functional::all_reduce", operators.WRITTEN_OUTSIDE}
MOVES |= {"_cudnn_init_dropout_state"}  # it runs, with a new seed, whenever the generator has been set
# A line of code, with the mode of its operator. None is the line that called a module, whichever that was.
Place = tuple[Site | None, object]
# An operator's line, its name, and which of its arguments are tensors.
Form = tuple[Site, str, tuple[str, ...]]


@dataclass(frozen=True)
class Expected:
    """What the analysis saw: the places that ran, those that ran only the first time, and numbers that vary."""

    places: frozenset[Place]
    first_time_only: frozenset[Place]
    varying: frozenset[Key]
    axes: Mapping[tuple[Site | None, str], set[object]]  # those along which each line's operators worked
    skips_compiled_code: bool = False
    is_blind_to_values: bool = False  # no value of the batch reached Python, not even as a shape
    can_count_rows: bool = False  # Python has each row's own values or lengths, in lists or arrays
    without_denominators: tuple[nn.Module, ...] = ()
    # Where a flag or a whole number reaches Python, which could use it unseen to pick a tensor, an index or a size.
    choices: frozenset[Key] = frozenset()
    empty: frozenset[Key] = frozenset()  # the selections that gave nothing, so that code may have been skipped
    unused: frozenset[Key] = frozenset()  # the operators that join rows, and whose results went nowhere
    # The operators that reduce the rows or work on such a result. Others may change with the size, as kernels do.
    reductions: frozenset[Form] = frozenset()
    # How often each line ran whose means need their denominators read. A further call's would go unread.
    means: Mapping[tuple[Site, str], int] = field(default_factory=dict)
    # The numbers that each line's operators were given, where Python could have counted something that the rows lacked.
    numbers: Mapping[tuple[Site, str], frozenset[str]] = field(default_factory=dict)
    scheduled: frozenset[tuple[Site, str]] = frozenset()  # the lines whose numbers have differed between analyses
    # The axis on which each line's results have one place for each row, for those lines that always have one.
    row_axes: Mapping[tuple[Site | None, str], int] = field(default_factory=dict, compare=False)

    def after(self, earlier: Expected) -> Expected:
        """A number that has changed since then, and again does not grow with the rows, is no count of them."""
        changed = {line for line, numbers in self.numbers.items() if numbers != earlier.numbers.get(line, numbers)}
        return replace(self, scheduled=earlier.scheduled | changed)

    @property
    def sees_values(self) -> bool:
        """Whether Python has anything of the batch but its size."""
        return self.can_count_rows or not self.is_blind_to_values

    def allows(self, key: Key, numbers: list[str]) -> bool:
        return key[:2] in self.scheduled or self.numbers.get(key[:2], frozenset(numbers)).issuperset(numbers)


def places_of(ops: Iterable[Op], *, skips_compiled_code: bool = False, caller: Site | None = None) -> frozenset[Place]:
    return frozenset(
        (None if op.key[0] == caller else op.key[0], operators.mode_of(op.name, op.arguments))
        for op in _watched(ops, skips_compiled_code)
    )


def forms_of(ops: Iterable[Op], *, skips_compiled_code: bool) -> frozenset[Form]:
    return frozenset(form_of(op.key, op.arguments) for op in _watched(ops, skips_compiled_code))


def _watched(ops: Iterable[Op], skips_compiled_code: bool) -> Iterator[Op]:
    counted = (op for op in ops if op.name not in MOVES and not (op.key[0].is_harmless or op.is_wrappers_own))
    return (op for op in counted if not (skips_compiled_code and op.is_compiled))


def form_of(key: Key, arguments: Mapping[str, Any]) -> Form:
    tensors = (name for name, each in arguments.items() if isinstance(each, Tensor | Ref) and name != "out")
    return *key[:2], tuple(tensors)


def numbers_of(trace: Trace, varying: frozenset[Key]) -> dict[tuple[Site, str], frozenset[str]]:
    """For the lines none of whose numbers change with the rows."""
    numbers, left_out = dict[tuple[Site, str], frozenset[str]](), {key[:2] for key in varying}
    for op in (each for each in _watched(trace.ops, False) if each.key[:2] not in left_out):
        made = trace.contents.get(op.outputs[0].id) if op.name == "lift_fresh" else None
        numbers[op.key[:2]] = numbers.get(op.key[:2], frozenset()).union(numbers_in(op.name, op.arguments, made))
    return numbers


def numbers_in(name: str, arguments: Mapping[str, Any], result: Any) -> list[str]:
    """What an operator is given from Python, other than shapes."""
    if name == "lift_fresh":
        is_small = result is not None and result.numel() <= MOST_CONSTANTS
        return [repr(result.tolist())] if is_small else []
    values = (value for argument, value in arguments.items() if argument not in SHAPE_ARGUMENTS)
    return [repr(each) for each in values if isinstance(each, int | float | str)]


def axes_of(ops: Iterable[Op], caller: Site | None = None) -> dict[tuple[Site | None, str], set[object]]:
    axes: dict[tuple[Site | None, str], set[object]] = {}
    for op in ops:
        axes.setdefault((None if op.key[0] == caller else op.key[0], op.name), set()).add(axes_in(op.arguments))
    return axes


def row_axes_of(
    ops: Iterable[Op], values: Mapping[int, Value], rows: int, caller: Site | None = None
) -> dict[tuple[Site | None, str], int]:
    """Matrix products are left out, because torch folds and turns their operands to suit the sizes."""
    found: dict[tuple[Site | None, str], int | None] = {}
    for op in (each for each in ops if each.outputs and each.name not in operators.MATRIX_PRODUCTS):
        value, line = values.get(op.outputs[0].id, SHARED), (None if op.key[0] == caller else op.key[0], op.name)
        has_rows = value.kind is Kind.ROWS and not value.is_ragged and op.outputs[0].shape[value.axis] == rows
        found[line] = value.axis if has_rows and found.get(line, value.axis) == value.axis else None
    return {line: axis for line, axis in found.items() if axis is not None}


def axes_in(arguments: Mapping[str, Any]) -> object:
    axes = arguments.get("dim", arguments.get("dims"))
    return tuple(axes) if isinstance(axes, list) else axes
