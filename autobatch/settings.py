"""The options of the search and the guard, validated before anything runs."""

from __future__ import annotations

import operator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    Strict,
    ValidationError,
    model_validator,
)

from autobatch.errors import InvalidArgumentError
from autobatch.units import MemoryLimit, parse_memory_limit


def _plain_int(value: Any) -> Any:
    """Let NumPy's integers through, but neither booleans nor floats."""
    return operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else value


Count = Annotated[int, BeforeValidator(_plain_int), Field(ge=1)]
Limit = Annotated[MemoryLimit, PlainValidator(parse_memory_limit)]
_Settings = TypeVar("_Settings", bound="Settings")
_Stored = TypeVar("_Stored", bound=BaseModel)


class Settings(BaseModel):
    """Options whose `checked` raises one `InvalidArgumentError` for all that is wrong with them."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    @classmethod
    def among(cls: type[_Settings], arguments: dict[str, object]) -> _Settings:
        """From those of a function's arguments that are these options."""
        return cls.checked(**{name: value for name, value in arguments.items() if name in cls.model_fields})

    @classmethod
    def checked(cls: type[_Settings], **values: object) -> _Settings:
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            problems = [
                str(error["ctx"]["error"])
                if error["type"] == "value_error"
                else f"{error['loc'][0]}={error['input']!r}: {error['msg']}."
                for error in invalid.errors()
            ]
            raise InvalidArgumentError(" ".join(problems)) from None


class Keywords(Settings):
    """The keywords that belong to one function each."""

    batch_size: Count = 1
    clip_grad_norm: float | None = Field(default=None, gt=0)
    shuffle: bool = True
    seed: int = 0


def read_stored(schema: type[_Stored], stored: object, what: str) -> _Stored:
    try:
        return schema.model_validate(stored)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        raise InvalidArgumentError(
            f"This is not {what} in a format that this autobatch reads, so nothing was loaded. "
            f"{'.'.join(map(str, problem['loc'])) or 'It'}: {problem['msg']}. If a newer release wrote it, upgrade."
        ) from None


class GuardSettings(Settings):
    """The keywords that the three decorators share."""

    min_micro_batch_size: Count = 1
    on_unfit: Literal["raise", "skip"] = "raise"
    memory_limit: Limit | None = None
    exact: bool = False
    micro_batch_size: Count | None = None
    multiple_of: Count = 1


class SearchSettings(Settings):
    """The keywords of `tune`. Their order is part of the cache's key."""

    mode: Literal["train", "eval"] = "train"
    memory_limit: Limit | None = None
    headroom: float = Field(default=0.05, ge=0, lt=1)
    start: Count | None = None
    min_batch_size: Count = 1
    max_batch_size: Count | None = None
    multiple_of: Count = 1
    objective: Literal["largest", "fastest"] = "largest"
    timing_seconds: float = Field(default=30, gt=0)
    try_remedies: bool = False
    cache: Annotated[Path, Strict(False), AfterValidator(Path.expanduser)] | None = None
    scan_seconds: float = Field(default=10, ge=0)
    progress: bool | None = None
    local: bool = False
    accumulation_steps: Count = 1
    effective_batch_size: Count | None = None

    @property
    def smallest_batch_size(self) -> int:
        return self.round_down(self.min_batch_size + self.multiple_of - 1)

    def limit_bytes(self, total_bytes: int | None) -> int | None:
        return None if self.memory_limit is None else self.memory_limit.in_bytes(total_bytes)

    def budget_bytes(self, limit_bytes: int | None) -> int | None:
        return None if limit_bytes is None else int(limit_bytes * (1 - self.headroom))

    def round_down(self, batch_size: float) -> int:
        return int(batch_size) // self.multiple_of * self.multiple_of

    def sizes_dividing(self, ranks: int) -> list[int]:
        """The allowed sizes that give `effective_batch_size` over this many data-parallel ranks, falling."""
        own, remainder = divmod(self.effective_batch_size or 0, ranks)
        sizes = range(
            self.round_down(min(own, self.max_batch_size or own)), self.smallest_batch_size - 1, -self.multiple_of
        )
        if remainder or not (dividing := [size for size in sizes if own % size == 0]):
            raise InvalidArgumentError(
                f"effective_batch_size={self.effective_batch_size} is not a multiple of {ranks} rank(s) times any size "
                "that min_batch_size, max_batch_size and multiple_of allow."
            )
        return dividing

    @model_validator(mode="after")
    def _leave_a_size(self) -> SearchSettings:
        if self.effective_batch_size is not None and self.accumulation_steps > 1:
            raise ValueError("Pass effective_batch_size= or accumulation_steps=, not both: one follows from the other.")
        if self.mode == "eval" and (self.effective_batch_size is not None or self.accumulation_steps > 1):
            raise ValueError(
                'mode="eval" accumulates no gradients. Leave out accumulation_steps= and effective_batch_size=.'
            )
        for name, bound in (("max_batch_size", self.max_batch_size), ("start", self.start)):
            if bound is not None and bound < self.smallest_batch_size:
                raise ValueError(
                    f"{name}={bound} is below {self.smallest_batch_size}, the smallest size that "
                    f"min_batch_size={self.min_batch_size} and multiple_of={self.multiple_of} allow."
                )
        return self
