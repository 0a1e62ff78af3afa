"""What the user asked of the callback, and what it has found so far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from autobatch.guard.pacing import Pacer
from autobatch.guard.pieces import Split
from autobatch.guard.weights import Weight
from autobatch.report import Report
from autobatch.settings import Count, GuardSettings, SearchSettings, Settings, read_stored


class Sizing(Settings):
    keep_batch_size: bool
    batch_size: Count | None
    batch_arg_name: str


class _Stored(BaseModel):
    format_version: Literal[1]
    batch_size: int | None
    guards: dict[str, dict[str, Any]]


@dataclass
class Plan:
    sizing: Sizing
    search: SearchSettings
    guard: GuardSettings
    weight: Weight | None
    split: Split | None
    lengths: Sequence[int] | None
    restored_batch_size: int | None = None
    # By stage, the latest last.
    found: dict[str, tuple[int, Report | None]] = field(default_factory=dict)
    pacers: dict[str, Pacer] = field(default_factory=dict)

    @property
    def leading_stage(self) -> str | None:
        """Training, once it has a size. Until then, the last stage that ran."""
        return "fit" if "fit" in self.found else next(reversed(self.found), None)

    def known_batch_size(self, stage: str) -> int | None:
        """The size that spares a search. A checkpoint's is kept within the bounds that the user gives now."""
        if self.sizing.batch_size is not None or stage != "fit" or self.restored_batch_size is None:
            return self.sizing.batch_size
        bounds = (self.restored_batch_size, self.search.max_batch_size, self.search.start)
        return max(self.search.smallest_batch_size, self.search.round_down(min(filter(None, bounds))))

    def keep(self, stage: str, batch_size: int, report: Report | None) -> None:
        self.found.pop(stage, None)
        self.found[stage] = batch_size, report

    def pacer(self, stage: str) -> Pacer:
        if stage not in self.pacers:
            self.pacers[stage] = Pacer()
        return self.pacers[stage]

    def state_dict(self) -> dict[str, Any]:
        guards = {stage: pacer.state_dict() for stage, pacer in self.pacers.items()}
        batch_size = self.found["fit"][0] if "fit" in self.found else self.restored_batch_size
        return _Stored(format_version=1, batch_size=batch_size, guards=guards).model_dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = read_stored(_Stored, state, "AutoBatch's entry in a checkpoint")
        self.restored_batch_size = stored.batch_size
        for stage, guard in stored.guards.items():
            self.pacer(stage).load_state_dict(guard)
