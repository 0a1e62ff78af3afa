"""Tensor parallelism: parameters that `parallelize_module` has split among ranks which share their batches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from autobatch.distributed.wrapper import Slot, Wrapper


class TensorParallel(Wrapper):
    """A model's DTensors, as far as their meshes go beyond the data-parallel groups."""

    def __init__(self, root: Any, groups: list[Any], size: int) -> None:
        super().__init__(root)
        self._groups, self.size = groups, size

    @classmethod
    def find(cls, root: Any, data_parallel: list[Wrapper]) -> TensorParallel | None:
        known, size = [group for each in data_parallel for group in each.process_groups()], 1
        groups: dict[str, Any] = {}
        for mesh in {getattr(parameter, "device_mesh", None) for parameter in root.parameters()} - {None}:
            own = [group for group in mesh.get_all_groups() if group not in known]  # type: ignore[union-attr]
            groups |= {group.group_name: group for group in own}
            size = max(size, math.prod(group.size() for group in own))
        return cls(root, [groups[name] for name in sorted(groups)], size) if size > 1 else None

    def reset(self) -> None:
        """DTensors keep nothing from one step to the next."""

    def gradient_slots(self) -> Iterator[Slot]:
        return iter(())

    def process_groups(self) -> list[Any]:
        return self._groups

    def ranks_spanned(self) -> int:
        return 1
