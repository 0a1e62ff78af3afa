"""Amounts of memory, as people write and read them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from numbers import Real

from autobatch.errors import InvalidArgumentError

_AMOUNT = re.compile(r"(?P<number>(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?P<unit>[a-z%]*)")
_UNIT_BYTES = {"b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNIT_BYTES[f"{_letter}b"] = 1000**_power
    # A bare letter is binary, as in Docker, Slurm and the JVM.
    _UNIT_BYTES.update(dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), 1024**_power))
_SMALLEST_BARE_BYTES = 1000
_FORMS = 'Write bytes (10e9), an amount with a unit ("10GiB", "512MB") or a share of the device (0.8, "80%").'


@dataclass(frozen=True)
class MemoryLimit:
    """Either a number of bytes or a share of the device's total."""

    amount: float
    is_share: bool = False

    def in_bytes(self, total_bytes: int | None) -> int:
        if not self.is_share:
            return int(self.amount)
        if total_bytes is None:
            raise InvalidArgumentError(
                f"memory_limit is {self.amount:.0%} of the device, whose total is not known. Give it in bytes."
            )
        return int(self.amount * total_bytes)


def parse_memory_limit(value: object) -> MemoryLimit:
    if isinstance(value, MemoryLimit):
        return value
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise _refusal(value, f"is a {type(value).__name__}")
    return _parse_number(value, float(value), may_be_share=not hasattr(value, "__index__"))


def _parse_text(text: str) -> MemoryLimit:
    if "," in text:
        raise _refusal(text, "has a comma, which could mark decimals or thousands")
    match = _AMOUNT.fullmatch(text.strip().lower())
    if match is None:
        raise _refusal(text, "is not a positive number with an optional unit")
    number, unit = float(match["number"].replace("_", "")), match["unit"]
    if not unit:
        return _parse_number(text, number, may_be_share="." in text)
    if unit == "%":
        if not 0 < number <= 100:
            raise _refusal(text, "is not between 0% and 100%")
        return MemoryLimit(number / 100, is_share=True)
    if unit not in _UNIT_BYTES:
        raise _refusal(text, f"has the unknown unit {unit!r}")
    if not 1 <= number * _UNIT_BYTES[unit] < math.inf:
        raise _refusal(text, "is not a positive, finite amount")
    return MemoryLimit(number * _UNIT_BYTES[unit])


def _parse_number(written: object, number: float, *, may_be_share: bool) -> MemoryLimit:
    if not 0 < number < math.inf:
        raise _refusal(written, "is not a positive, finite amount")
    if may_be_share and number <= 1:
        return MemoryLimit(number, is_share=True)
    if number < _SMALLEST_BARE_BYTES:
        raise _refusal(written, f"has no unit, so it is ambiguous: {number:g} bytes, {number:g} GiB or {number:g}%?")
    return MemoryLimit(number)


def _refusal(value: object, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"memory_limit={value!r} {problem.rstrip('.')}{'' if '?' in problem else '.'} {_FORMS}")


def read_bytes(number: str, unit: str) -> int:
    """The bytes in an amount that torch or NumPy printed."""
    return int(float(number) * _UNIT_BYTES[unit.lower()])


def format_bytes(nbytes: float | None) -> str:
    if nbytes is None:
        return "unknown"
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(nbytes) >= 1024**power:
            return f"{nbytes / 1024**power:.2f} {unit}"
    return f"{nbytes:.0f} B"
