"""Which truth values about the whole batch its micro-batches can vouch for, so that a step may branch on them."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from autobatch.strategies.analysis import operators
from autobatch.strategies.analysis.pair import Input, Pair
from autobatch.strategies.analysis.values import EITHER_ANSWER, Kind, Value

_NOT = ("logical_not", "bitwise_not")
_AND = ("logical_and", "bitwise_and", "__and__", "mul", "all")
_OR = ("logical_or", "bitwise_or", "__or__", "add", "any")
_MOVES = operators.RESHAPES | operators.PERMUTATIONS | {"select", "slice", "unbind", "stack", "cat"}


def follow_mixed(pair: Pair) -> Value:
    """For an operator with an input in which rows are mixed. Its result is mixed too, for the same reason."""
    live = [each for each in pair.inputs if each.value.kind is not Kind.SHARED]
    first = next(each.value for each in live if each.value.kind is Kind.MIXED)
    return replace(first, same_in_parts=_answers_after(pair.large.name, live))


def same_in_parts(flag: Input) -> frozenset[bool]:
    """If every micro-batch gives one answer to `any()` or `all()`, so does the whole batch."""
    return EITHER_ANSWER if flag.value.kind in (Kind.MAX, Kind.MIN) else flag.value.same_in_parts


def _answers_after(name: str, live: list[Input]) -> frozenset[bool]:
    answers, is_alone = EITHER_ANSWER.intersection(*map(same_in_parts, live)), len(live) == 1
    if name in _MOVES:
        return answers
    if any(each.ref.dtype != torch.bool for each in live):
        return answers if is_alone and name in operators.COMPARISONS else frozenset()
    if name in _NOT:
        return frozenset(not each for each in answers)
    if name not in _AND + _OR:
        return frozenset()
    # Each micro-batch may fail another of several conditions, all of which the whole batch meets.
    return answers if is_alone and math.prod(live[0].ref.shape) == 1 else answers & {name in _AND}
