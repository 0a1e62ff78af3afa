"""One operator in both traces."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from autobatch.strategies.analysis.records import Op, Ref
from autobatch.strategies.analysis.rows import Owners, in_blocks
from autobatch.strategies.analysis.values import Value

# Numbers that give a shape or a place. They differ between the traces without changing any row's values.
SHAPE_ARGUMENTS = frozenset(
    {"size", "stride", "shape", "repeats", "start", "end", "split_size", "split_sizes", "output_size", "N"}
    | {"input_lengths", "target_lengths"}
)
IRREGULAR = -1


class Sizes(NamedTuple):
    """The numbers of rows in the two traces."""

    small: int
    large: int

    def grows(self, small: float, large: float) -> bool:
        return bool(small) and math.isclose(small * self.large, large * self.small, rel_tol=1e-6)

    def axis_of(self, small: tuple[int, ...], large: tuple[int, ...]) -> int | None:
        """The row axis. None if there is none, and `IRREGULAR` if there are two, or it is not in proportion."""
        if small == large:
            return None
        axes = [axis for axis, (a, b) in enumerate(zip(small, large, strict=False)) if a != b]
        is_regular = len(small) == len(large) and len(axes) == 1 and self.grows(small[axes[0]], large[axes[0]])
        return axes[0] if is_regular else IRREGULAR


class Input(NamedTuple):
    """One tensor argument, as it is in the larger trace."""

    name: str
    ref: Ref
    value: Value


class Pair:
    """An operator of the larger trace, beside the same one of the smaller."""

    def __init__(
        self,
        small: Op,
        large: Op,
        sizes: Sizes,
        value_of: Callable[[Ref, Ref], Value],
        small_contents: dict[int, Any],
        contents: dict[int, Any],
        exports: list[Pair],
    ) -> None:
        self.small, self.large, self.sizes, self.contents = small, large, sizes, contents
        self._small_contents, self.exports = small_contents, exports
        smalls, larges = small.inputs(), large.inputs()
        self.is_alike = len(smalls) == len(larges) and len(small.outputs) == len(large.outputs)
        self.inputs = [
            Input(name, ref, value_of(other, ref)) for (_, other), (name, ref) in zip(smalls, larges, strict=False)
        ]
        self.outputs = list(zip(small.outputs, large.outputs, strict=False))

    def axis(self, index: int = 0) -> int | None:
        small, large = self.outputs[index]
        return self.sizes.axis_of(small.shape, large.shape)

    def owners_of(self, each: Input) -> Owners:
        """Positions that any row may own are dealt out in equal blocks."""
        return each.value.owners or in_blocks(each.ref.shape[each.value.axis], self.sizes.large)

    def changed_numbers(self) -> list[str]:
        """The arguments that hold numbers, other than shapes and the rows' bounds, and differ between the traces."""
        smalls = self.small.arguments
        numbers = ((name, value) for name, value in self.large.arguments.items() if _holds_numbers(value))
        changed = (name for name, value in numbers if value != smalls.get(name) and value == value)
        return [name for name in changed if not self._is_shape(name)]

    def _is_shape(self, argument: str) -> bool:
        """The bounds of a slice or a range are a shape only along the rows, or along an axis that is broadcast."""
        if argument not in ("start", "end"):
            return argument in SHAPE_ARGUMENTS
        dim = self.large.arguments.get("dim", 0)
        sliced = [(self.small.arguments["self"], self.large.arguments["self"])] if self.large.name == "slice" else []
        is_broadcast = any(large.shape[dim] == 1 for _, large in sliced)
        return is_broadcast or any(a.shape[dim:][:1] != b.shape[dim:][:1] for a, b in sliced + self.outputs)

    def made_numbers(self) -> tuple[Any, Any]:
        """The numbers from Python that go into the result, in each trace. None if they are too many to have kept."""
        if self.large.name == "lift_fresh":
            kept = self._small_contents.get(self.small.outputs[0].id), self.contents.get(self.large.outputs[0].id)
            small, large = (None if each is None else each.flatten().tolist() for each in kept)
            return small, large
        names = self.changed_numbers() or [name for name in ("fill_value", "s") if name in self.large.arguments]
        return [self.small.arguments[name] for name in names], [self.large.arguments[name] for name in names]


def _holds_numbers(value: Any) -> bool:
    return all(isinstance(each, int | float) for each in (value if isinstance(value, list) else [value]))
