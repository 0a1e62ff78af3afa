"""Find the batch size that fits, and survive out-of-memory errors, in PyTorch."""

from autobatch.data.loaders import resize_loader
from autobatch.errors import (
    AutobatchError,
    InvalidArgumentError,
    NothingFitsError,
    UnsupportedError,
    UpdateInterruptedError,
)
from autobatch.recovery.cleanup import reshard_and_cleanup
from autobatch.recovery.oom import is_oom, register_oom_pattern
from autobatch.report import Report
from autobatch.search.api import find_batch_size, tune

__all__ = [
    "AutobatchError",
    "InvalidArgumentError",
    "NothingFitsError",
    "Report",
    "UnsupportedError",
    "UpdateInterruptedError",
    "find_batch_size",
    "is_oom",
    "register_oom_pattern",
    "reshard_and_cleanup",
    "resize_loader",
    "tune",
]
