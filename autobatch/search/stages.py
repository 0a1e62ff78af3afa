"""The stages of a search: the cache, the descent, the ranks' agreement, timing and remedies."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from autobatch.memory import host
from autobatch.parallel.ranks import OneRank
from autobatch.remedies import can_checkpoint, checkpoint_activations, offload_activations
from autobatch.report import Report
from autobatch.search.agreement import Together
from autobatch.search.cache import Cache, key_of
from autobatch.search.descent import Descent
from autobatch.search.findings import report_of
from autobatch.search.progress import Display
from autobatch.search.timing import Timing
from autobatch.search.trial import TrialRunner
from autobatch.settings import SearchSettings

_MORE_ROOM = 1.1
_HOST_SHARE_FOR_OFFLOAD = 0.5


class Stages:
    def __init__(self, runner: TrialRunner, settings: SearchSettings, ranks: OneRank, display: Display) -> None:
        self._runner, self._settings, self._ranks, self._display = runner, settings, ranks, display

    def run(self) -> Report:
        settings, cache = self._settings, None
        if settings.cache is not None:
            # Only one rank needs the file, and its word decides.
            if self._ranks.rank == 0:
                cache = Cache(settings.cache, key_of(self._runner, settings, self._ranks.world_size))
            if (remembered := self._confirmed(cache.read() if cache else None)) is not None:
                return remembered
        report = self._search()
        if settings.try_remedies:
            report = report.model_copy(update={"remedies": self._remedies(report)})
        if cache is not None and report.batch_size:
            cache.write(report)
        return report

    def _search(self) -> Report:
        descent, ranks = Descent(self._runner, self._settings, self._display), self._ranks
        together = Together(descent, ranks)
        with ranks.alone():
            own = descent.run()
        largest = together.agree(own) if ranks.world_size > 1 else own
        is_timed = largest and self._settings.objective == "fastest"
        batch_size = Timing(descent, together).fastest(largest) if is_timed else largest
        report = report_of(descent, batch_size, largest, ranks.count_sharing(self._runner.memory.identity()))
        limited_by = report.limited_by
        if batch_size < largest:
            limited_by = "speed"
        elif together.tightest_rank not in (None, ranks.rank) and own != largest:
            limited_by = "other_rank"
        return report.model_copy(update={"tightest_rank": together.tightest_rank, "limited_by": limited_by})

    def _confirmed(self, stored: Report | None) -> Report | None:
        """The cache's answer, if memory has not grown since and one trial of it passes."""
        descent = Descent(self._runner, self._settings, self._display)
        limit, budget = descent.controller.limit_bytes, descent.controller.budget_bytes
        if stored and stored.limit_bytes and limit and stored.limited_by in ("device_memory", "host_memory"):
            # On a CPU, a limit that nothing reports shows only on being tested.
            limit = self._runner.memory.tested_limit_bytes(int(stored.limit_bytes * _MORE_ROOM) + 1)
            stored = None if limit and limit > stored.limit_bytes * _MORE_ROOM else stored
        (batch_size,) = self._ranks.largest(stored.batch_size if stored else 0)
        if not batch_size or not Together(descent, self._ranks).lasts(batch_size):
            return None
        if self._ranks.largest(budget is not None and (descent.trials[0].peak_bytes or 0) > budget)[0]:
            return None
        report = stored or report_of(descent, batch_size, batch_size, 1).model_copy(update={"limited_by": "other_rank"})
        note = f"The size is from the cache at {self._settings.cache}, and was confirmed by running it."
        return report.model_copy(update={"trials": descent.trials, "notes": [*report.notes, note]})

    def _remedies(self, report: Report) -> dict[str, int]:
        runner, settings = self._runner, self._settings
        model, sizes = runner.model.module, {}
        if runner.workload.is_training and can_checkpoint(model):
            sizes["checkpoint_activations"] = self._size_with(lambda: checkpoint_activations(model), settings)
        if runner.workload.is_training and runner.memory.device.type != "cpu":
            # Nothing would raise when the host ran out.
            sample_bytes = max(report.breakdown.activations_bytes / max(report.batch_size, 1), 1)
            most = max(
                int(host.available_bytes() * _HOST_SHARE_FOR_OFFLOAD / sample_bytes), settings.smallest_batch_size
            )
            bounded = settings.model_copy(update={"max_batch_size": min(most, settings.max_batch_size or most)})
            sizes["offload_activations"] = self._size_with(offload_activations, bounded)
        return sizes

    def _size_with(self, remedy: Callable[[], AbstractContextManager[object]], settings: SearchSettings) -> int:
        runner = self._runner.with_remedy(remedy)
        with self._ranks.alone():
            own = Descent(runner, settings.model_copy(update={"start": None}), self._display).run()
        runner.keep_only_graphs_for(0)
        return -self._ranks.largest(-own)[0]
