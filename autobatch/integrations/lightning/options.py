"""What the user asked of the callback, and what it has found so far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4
from weakref import WeakValueDictionary

from pydantic import BaseModel

from autobatch.data.micro_batches import Split
from autobatch.guard.policy import MicroBatchPolicy
from autobatch.report import Report
from autobatch.settings import Count, GuardSettings, SearchSettings, Settings, read_stored
from autobatch.step.weights import Weight


class Sizing(Settings):
    """The arguments that say where the batch size comes from."""

    keep_batch_size: bool
    batch_size: Count | None
    batch_arg_name: str


class _Stored(BaseModel):
    """The callback's entry in a checkpoint."""

    format_version: Literal[1]
    batch_size: int | None
    guards: dict[str, dict[str, Any]]


options_by_token: WeakValueDictionary[str, Options] = WeakValueDictionary()


@dataclass
class Options:
    """The callback's arguments, with the sizes found and each stage's policy."""

    sizing: Sizing
    search: SearchSettings
    guard: GuardSettings
    weight: Weight | None
    split: Split | None
    lengths: Sequence[int] | None
    restored_batch_size: int | None = None
    # By stage, the latest last.
    found: dict[str, tuple[int, Report | None]] = field(default_factory=dict)
    policies: dict[str, MicroBatchPolicy] = field(default_factory=dict)
    # What the attribute named `batch_arg_name` held before it was given a size. Validation goes on using that.
    own_attribute: int | None = None
    token: str = field(default_factory=lambda: uuid4().hex)

    def __post_init__(self) -> None:
        options_by_token[self.token] = self

    @property
    def leading_stage(self) -> str:
        """Training, once it has a size. Until then, the last stage that ran."""
        return "fit" if "fit" in self.found else next(reversed(self.found), "fit")

    def known_batch_size(self, stage: str) -> int | None:
        """The size given or restored, if any. A checkpoint's is kept within the bounds that the user gives now."""
        if self.sizing.batch_size is not None or stage != "fit" or self.restored_batch_size is None:
            return self.sizing.batch_size
        bounds = (self.restored_batch_size, self.search.max_batch_size, self.search.start)
        return max(self.search.smallest_batch_size, self.search.round_down(min(filter(None, bounds))))

    def keep(self, stage: str, batch_size: int, report: Report | None) -> None:
        self.found.pop(stage, None)
        self.found[stage] = batch_size, report

    def policy(self, stage: str) -> MicroBatchPolicy:
        return self.policies.get(stage) or self.policies.setdefault(stage, MicroBatchPolicy())

    def state_dict(self) -> dict[str, Any]:
        guards = {stage: policy.state_dict() for stage, policy in self.policies.items()}
        batch_size = self.found["fit"][0] if "fit" in self.found else self.restored_batch_size
        return _Stored(format_version=1, batch_size=batch_size, guards=guards).model_dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = read_stored(_Stored, state, "AutoBatch's entry in a checkpoint")
        self.restored_batch_size = stored.batch_size
        for stage, guard in stored.guards.items():
            self.policy(stage).load_state_dict(guard)
