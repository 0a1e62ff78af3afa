"""The report that a search returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autobatch.errors import AutobatchError
from autobatch.memory.forecast import Forecast
from autobatch.report.plot import draw
from autobatch.report.records import ReportFields
from autobatch.report.text import describe
from autobatch.units import parse_memory_limit

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report(ReportFields, frozen=True):
    """The result of `tune`. `model_dump_json()` stores it, and `Report.model_validate_json()` opens it again."""

    def forecast(self, memory_limit: float | str) -> int:
        """The size that another limit would allow, with the same headroom and however much data there is.

        Nothing is run, so it is an estimate. 0 means that not one sample would fit.
        """
        limit_bytes = parse_memory_limit(memory_limit).in_bytes(self.total_bytes)
        if not any(curve.per_sample or curve.per_pair for curve in self.curves):
            raise AutobatchError(
                "This search has no memory model to forecast from: it needs two sizes whose memory was measured. "
                "Run it without start=, on at least three samples."
            )
        return Forecast(self.curves).largest_batch_size(limit_bytes * (1 - self.headroom))

    def plot(self) -> Figure:
        """Memory against batch size: forecast, trials and limit. Needs matplotlib."""
        return draw(self)

    def __str__(self) -> str:
        return describe(self)
