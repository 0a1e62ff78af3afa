"""What a search found, and the evidence."""

from autobatch.report.records import Advice, Breakdown, Trial
from autobatch.report.report import Report

__all__ = ["Advice", "Breakdown", "Report", "Trial"]
