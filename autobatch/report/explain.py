"""`explain`: the diagnosis for an error that the user caught."""

from __future__ import annotations

import math
from typing import cast

from torch import nn

from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError, NothingFitsError
from autobatch.memory.storages import local_bytes
from autobatch.recovery.failure import Failure
from autobatch.recovery.oom import Cause
from autobatch.report import Breakdown, Report
from autobatch.report.advice import Evidence, advise, ranks_on_this_gpu
from autobatch.units import format_bytes


def explain(model: nn.Module, error: BaseException | str) -> Report:
    """Say where the memory was when `error` was raised, and what to try. Print the result.

    It reads the figures in the error's text, and runs nothing. `tune` knows more, since it can measure.
    """
    if isinstance(error, NothingFitsError):
        return cast(Report, error.report)
    wrapped = WrappedModel(model)
    failure = Failure.of(error if isinstance(error, BaseException) else RuntimeError(error))
    if failure.cause in (Cause.OTHER, Cause.DEVICE_LOST, Cause.TOO_SMALL):
        raise InvalidArgumentError(f"This is not an out-of-memory error, so there is nothing to explain: {error!r}")
    device = wrapped.device
    breakdown, requested = _breakdown(wrapped, failure), failure.requested_bytes
    held = (failure.allocated_bytes or 0) + breakdown.unused_reserved_bytes
    limit = None if failure.free_bytes is None else min(held + failure.free_bytes, failure.allowed_bytes or math.inf)
    evidence = Evidence(
        wrapped,
        breakdown,
        int(limit or requested or 0),
        failure.total_bytes,
        lone_unit_bytes=wrapped.lone_unit_bytes() or _flattened_whole(wrapped, requested),
        ranks_on_device=ranks_on_this_gpu() if device.type == "cuda" else 1,
        may_defragment=failure.is_fragmentation and (device.type == "cpu" or wrapped.memory.may_defragment()),
    )
    return Report(
        batch_size=0,
        limited_by="out_of_memory",
        limit_bytes=None if limit is None else int(limit),
        total_bytes=failure.total_bytes,
        missing_bytes=None if limit is None or requested is None else max(0, int(held + requested - limit)),
        device=str(device),
        breakdown=breakdown,
        advice=advise(evidence) if evidence.limit_bytes else [],
        notes=[
            f"A request for {format_bytes(requested)} failed. The figures are from the error's text, which cannot "
            "tell activations from optimizer state: both are under other."
        ],
    )


def _breakdown(model: WrappedModel, failure: Failure) -> Breakdown:
    device, parameters = model.device, model.parameters()
    gradients = [p.grad for p in parameters if isinstance(p, nn.Parameter) and p.grad is not None]
    known = local_bytes(parameters, device), local_bytes(gradients, device)
    allocated, unused = failure.allocated_bytes, failure.unused_reserved_bytes or 0
    others = 0
    if failure.total_bytes is not None and failure.free_bytes is not None and allocated is not None:
        others = max(0, failure.total_bytes - failure.free_bytes - allocated - unused)
    return Breakdown(
        parameters_bytes=known[0],
        gradients_bytes=known[1],
        other_bytes=max(0, (allocated or 0) - sum(known)),
        unused_reserved_bytes=unused,
        other_processes_bytes=others,
    )


def _flattened_whole(model: WrappedModel, requested_bytes: int | None) -> int:
    """FSDP1 is what asks for all the parameters again in one block, while it wraps."""
    sizes = [local_bytes([parameter]) for parameter in model.parameters()]
    if requested_bytes is None or not sizes or max(sizes) > 0.9 * sum(sizes):
        return 0
    return (
        sum(sizes)
        if math.isclose(requested_bytes, sum(sizes), rel_tol=0.002, abs_tol=2**20 * (sum(sizes) > 2**27))
        else 0
    )
