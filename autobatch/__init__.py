"""Find the batch size that fits, and survive out-of-memory errors, in PyTorch."""

from autobatch.data.loaders import resize_loader
from autobatch.errors import (
    AutobatchError,
    InvalidArgumentError,
    NothingFitsError,
    RankFailedError,
    UnsupportedError,
    UpdateInterruptedError,
)
from autobatch.guard.decorators import custom_step, infer_step, train_step
from autobatch.recovery.cleanup import reshard_and_cleanup
from autobatch.recovery.oom import is_oom, register_oom_pattern
from autobatch.report import Report
from autobatch.report.explain import explain
from autobatch.search.api import find_batch_size, tune
from autobatch.search.budget import budget_sampler
from autobatch.strategies.offload import offload_activations
from autobatch.strategies.remedies import checkpoint_activations

__all__ = [
    "AutobatchError",
    "InvalidArgumentError",
    "NothingFitsError",
    "RankFailedError",
    "Report",
    "UnsupportedError",
    "UpdateInterruptedError",
    "budget_sampler",
    "checkpoint_activations",
    "custom_step",
    "explain",
    "find_batch_size",
    "infer_step",
    "is_oom",
    "offload_activations",
    "register_oom_pattern",
    "reshard_and_cleanup",
    "resize_loader",
    "train_step",
    "tune",
]
