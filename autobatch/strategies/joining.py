"""Joining the outputs of micro-batches by the rules that the analysis found."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from autobatch.data import joining
from autobatch.data.metadata import concatenated
from autobatch.data.structure import Path, children, is_array, name_of, rebuild
from autobatch.strategies.analysis.records import Ref
from autobatch.strategies.analysis.values import Denominator, Reading
from autobatch.strategies.errors import NotExact, StaleAnalysis


@dataclass(frozen=True)
class Rule:
    """How one part of an output is joined. "guess" is for the last resort, where nothing was seen."""

    how: Literal["cat", "items", "sum", "mean", "max", "min", "same", "none", "fields", "guess"]
    axis: int = 0
    kind: str | None = None  # of the output that was seen, as `kind_of` names it
    denominators: frozenset[Denominator] = frozenset()
    has_constant: bool = False
    may_have_rows: bool = True  # False if its shape was seen to be the same for any rows
    only_value: object = None  # if the rule was seen to hold for no other
    origins: frozenset[Reading] = frozenset()  # it holds for any value all the same, if that is one of these
    fields: dict[Any, Rule] = field(default_factory=dict)

    def all_denominators(self) -> frozenset[Denominator]:
        return self.denominators.union(*(rule.all_denominators() for rule in self.fields.values()))

    def leaves_out_a_cache(self) -> bool:
        return self.how == "none" or any(rule.leaves_out_a_cache() for rule in self.fields.values())

    def all_origins(self) -> frozenset[Reading]:
        return self.origins.union(*(rule.all_origins() for rule in self.fields.values()))


@dataclass
class Joiner:
    """For the outputs of micro-batches with these rows, readings and shares of the loss.

    If `is_checked`, what cannot be joined exactly raises `NotExact`. Otherwise it is guessed.
    """

    rows: Sequence[int]
    readings: Sequence[Mapping[Reading, float]]
    shares: Sequence[float] | None = None
    pad_value: float | None = None
    is_checked: bool = True
    is_training: bool = False

    def weights(self, rule: Rule) -> list[float]:
        """By what each micro-batch's mean counts in the whole batch's."""
        by_rows = [rows / max(sum(self.rows), 1) for rows in self.rows]
        first, *others = [self._weights_by(each, by_rows) for each in self._in_use(rule.denominators)] or [by_rows]
        if not all(are_close(first, other) for other in others):
            raise NotExact("its terms are divided by counts that are not in proportion")
        if rule.has_constant and not math.isclose(sum(first), 1, rel_tol=1e-5):
            raise NotExact("it adds a constant to a mean whose count is clamped or smoothed")
        return first

    def _in_use(self, denominators: frozenset[Denominator]) -> set[Denominator]:
        """A loop that takes a mean at each time step takes fewer in a shorter batch."""
        taken = {each for each in denominators if any(each.divisor in found for found in self.readings)}
        lines = {each.divisor.key[:2] for each in taken}
        return taken | {each for each in denominators if each.divisor.key[:2] not in lines}

    def _weights_by(self, denominator: Denominator, by_rows: list[float]) -> list[float]:
        if not all(denominator.divisor in each and denominator.counted in each for each in self.readings):
            if denominator.is_by_rows:
                return by_rows
            raise NotExact(f"the mean at {denominator.divisor.key[0]} is not taken in every micro-batch")
        total = whole_divisor(denominator, sum(each[denominator.counted] for each in self.readings))
        # If nothing counts, the whole batch's mean is whatever its parts' are.
        return [each[denominator.divisor] / total for each in self.readings] if total else by_rows

    def join(self, outputs: Sequence[Any], rule: Rule, path: Path = ()) -> Any:
        try:
            if rule.how != "guess":
                return self._join(outputs, rule, path)
        except NotExact:
            if self.is_checked:
                raise
        may_have_rows = rule.may_have_rows or rule.kind != kind_of(outputs[0])  # it may be another output by now
        return joining.join(
            outputs, self.rows, self.shares, path, is_training=self.is_training, may_have_rows=may_have_rows
        )

    def _join(self, outputs: Sequence[Any], rule: Rule, path: Path) -> Any:
        first = outputs[0]
        # A step may return what it works out anyway only now and then, and then no operator shows the difference.
        if rule.how not in ("cat", "none") and rule.kind and (others := set(map(kind_of, outputs)) - {rule.kind}):
            raise StaleAnalysis(f"{name_of(path, 'output')} is {min(others)}, and was {rule.kind}")
        if rule.how == "fields":
            each = [children(output) or {} for output in outputs]
            if any(entries.keys() != rule.fields.keys() for entries in each):
                raise NotExact(f"{name_of(path, 'output')} has other entries for other rows")
            columns = {key: [entries[key] for entries in each] for key in rule.fields}
            return rebuild(first, {key: self.join(columns[key], rule.fields[key], (*path, key)) for key in columns})
        if rule.how == "items":
            return type(first)(chain.from_iterable(outputs))
        if rule.how == "cat":
            return self._concatenate(outputs, rule.axis, path)
        if rule.how == "none":
            return None
        if rule.how == "same" and not all(_is_equal(output, first) for output in outputs[1:]):
            raise NotExact(f"{name_of(path, 'output')} differs between micro-batches in a way that was not seen")
        # Unchecked, a guess is better only than a rule for another number than the one that is returned.
        is_in_question = self.is_checked or not (rule.origins or rule.how == "same")
        if is_in_question and not self._holds_for(outputs, rule):
            raise StaleAnalysis(f"{name_of(path, 'output')} is worked out from the rows in Python")
        if rule.how == "same":
            return first
        if rule.how in ("max", "min"):
            return functools.reduce(functools.partial(_extreme, rule.how), outputs)
        if rule.how == "mean":
            weights = self.weights(rule)
            outputs = [output * weight for output, weight in zip(outputs, weights, strict=True) if weight] or [first]
        return sum(outputs[1:], outputs[0])

    def _holds_for(self, outputs: Sequence[Any], rule: Rule) -> bool:
        if rule.only_value is None or all(_is_equal(output, rule.only_value) for output in outputs):
            return True
        return any(list(outputs) == [each.get(origin) for each in self.readings] for origin in rule.origins)

    def _concatenate(self, outputs: Sequence[Any], axis: int, path: Path) -> Any:
        is_tensor = isinstance(outputs[0], Tensor)
        if not is_tensor and type(outputs[0]).__name__ != "ndarray":
            raise NotExact(f"{name_of(path, 'output')} is a {type(outputs[0]).__name__}, which holds more than rows")
        if len({output.ndim for output in outputs}) > 1 or outputs[0].ndim <= axis:
            raise NotExact(f"{name_of(path, 'output')} loses its row axis in a micro-batch")
        longest = [max(lengths) for lengths in zip(*(output.shape for output in outputs), strict=True)]
        padded = []
        for output in outputs:
            missing = [0 if dim == axis else longest[dim] - length for dim, length in enumerate(output.shape)]
            if any(missing) and self.pad_value is None:
                raise NotExact(f"{name_of(path, 'output')} differs in more than its rows, and there is no pad_value=")
            padded.append(self._padded(output, missing) if any(missing) else output)
        return concatenated(padded, self.rows, axis) if is_tensor else sys.modules["numpy"].concatenate(padded, axis)

    def _padded(self, output: Any, missing: list[int]) -> Any:
        if not isinstance(output, Tensor):
            return sys.modules["numpy"].pad(output, [(0, each) for each in missing], constant_values=self.pad_value)
        return functional.pad(
            output, [amount for each in reversed(missing) for amount in (0, each)], value=self.pad_value
        )


def kind_of(output: Any) -> str:
    if isinstance(output, Tensor | Ref) or (is_array(output) and output.ndim):
        return f"an array of {len(output.shape)} dimensions"
    return "None" if output is None else "a plain value" if children(output) is None else "a container"


def whole_divisor(denominator: Denominator, count: float) -> float:
    return max(count + denominator.offset, denominator.minimum) if denominator.minimum else count + denominator.offset


def are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-9) for a, b in zip(first, second, strict=True))


def _is_equal(a: Any, b: Any) -> bool:
    # The analysis has seen that a tensor does not depend on the rows, and comparing it would wait for the device.
    if a is b or isinstance(a, Tensor):
        return True
    return bool((a == b).all()) if is_array(a) and a.ndim else joining.are_equal(a, b)


def _extreme(which: str, a: Any, b: Any) -> Any:
    if isinstance(a, Tensor):
        return torch.maximum(a, b) if which == "max" else torch.minimum(a, b)
    if is_array(a):
        return a.clip(b, None) if which == "max" else a.clip(None, b)
    return max(a, b) if which == "max" else min(a, b)
