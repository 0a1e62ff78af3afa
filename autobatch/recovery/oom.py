"""Recognising an out-of-memory error, and telling it from its look-alikes."""

from __future__ import annotations

import enum
import re
from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch.utils.hooks import RemovableHandle

from autobatch.errors import AutobatchError, InvalidArgumentError


class Cause(enum.Enum):
    """What an error says about memory."""

    OUT_OF_MEMORY = "out of memory"
    SIZE_LIMIT = "too large for a kernel"
    MAYBE_MEMORY = "a library error that may be lack of memory"
    TOO_SMALL = "too small for batch normalization"
    DEVICE_LOST = "device lost"
    OTHER = "other"


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# In this order, because texts of the first two kinds may also say "out of memory".
_RULES = {
    Cause.DEVICE_LOST: _any_of(
        "illegal memory access|illegal instruction|misaligned address|invalid program counter",
        "device-side assert triggered|unspecified launch failure|ERROR_DEVICE_LOST",
        r"!handles_\.at\(i\) INTERNAL ASSERT",
        r"NCCL error|NCCL communicator|Cuda failure|Failed to CUDA calloc|Watchdog caught",
    ),
    Cause.OTHER: _any_of(
        "out of resource: ",  # on-chip memory of one Triton kernel
        "more than 1EB",
        "shared memory|shared file mapping|DataLoader worker \\(pid",
    ),
    Cause.OUT_OF_MEMORY: _any_of(
        r"out of memory|\bMemoryError\b|ArrayMemoryError|OutOfMemory",
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CachingAllocator",
        "_ALLOC_FAILED|_ALLOCATION_FAILED|miopenStatusAllocFailed|rocblas_status_memory_error",
        "Invalid buffer size|ERROR_OUT_OF_(DEVICE_MEMORY|HOST_MEMORY|RESOURCES)|can NOT allocate memory block",
        "RESOURCE_EXHAUSTED|Resource exhausted",
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|posix_memalign\(.*12 vs 0|bad_alloc",
        "Unable to allocate .* for an array",
    ),
    Cause.SIZE_LIMIT: _any_of(
        "canUse32BitIndexMath|32-bit index math|than INT_MAX elements",
        "invalid configuration argument|when the batch size exceeds",
    ),
    Cause.MAYBE_MEMORY: _any_of(
        "CUDNN_STATUS_(NOT_SUPPORTED|INTERNAL_ERROR|EXECUTION_FAILED)",
        "Unable to find a valid cuDNN algorithm|unable to find an engine",
        "CUBLAS_STATUS_NOT_INITIALIZED|CUFFT_INTERNAL_ERROR|CUSOLVER_STATUS_INTERNAL_ERROR",
        "API call failed at .*aoti_runner",
        r"mha_graph.execute\(.*is_good|Triton Error \[CUDA\]: invalid argument",  # too many rows for one kernel
        "could not (create|execute) a primitive$",  # oneDNN, when its own malloc fails
    ),
    Cause.TOO_SMALL: _any_of("Expected more than 1 value per channel"),
}
_user_patterns: OrderedDict[int, re.Pattern[str]] = OrderedDict()


def is_oom(error: BaseException) -> bool:
    """Whether a smaller batch would help, with the device still usable.

    True also for a kernel's size limit. False for library errors that only sometimes mean memory, such as
    `CUDNN_STATUS_NOT_SUPPORTED`: the search and the decorators settle those by trying a smaller batch.
    """
    return cause_of(error) in (Cause.OUT_OF_MEMORY, Cause.SIZE_LIMIT)


def register_oom_pattern(pattern: str) -> RemovableHandle:
    """Count errors whose text matches this regular expression as out of memory, until the handle is removed."""
    try:
        compiled = re.compile(pattern)
    except (re.error, TypeError) as invalid:
        raise InvalidArgumentError(f"pattern={pattern!r} is not a regular expression: {invalid}.") from None
    handle = RemovableHandle(_user_patterns)
    _user_patterns[handle.id] = compiled
    return handle


def may_be_oom(error: BaseException) -> bool:
    """`is_oom`, or a library error that only sometimes means memory."""
    return cause_of(error) in (Cause.OUT_OF_MEMORY, Cause.SIZE_LIMIT, Cause.MAYBE_MEMORY)


def cause_of(error: BaseException) -> Cause:
    # An AutobatchError may quote an out-of-memory error, but it means that retrying is over.
    if not isinstance(error, Exception) or isinstance(error, AutobatchError):
        return Cause.OTHER
    causes = [_own_cause(link) for link in _wrapped(error)]
    return next((cause for cause in _RULES if cause in causes), Cause.OTHER)


def message_of(error: BaseException) -> str:
    """The text of the error that decides `cause_of`."""
    cause = cause_of(error)
    link = next((link for link in _wrapped(error) if _own_cause(link) is cause), error)
    return _own_text(link) or type(link).__name__


def _wrapped(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps. Not `__context__`: a bug in an OOM handler has the OOM as its context."""
    seen = set()
    link: object = error
    while isinstance(link, BaseException) and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = getattr(link, "inner_exception", None) or link.__cause__


def _own_text(error: BaseException) -> str:
    text = str(error)
    if "Traceback (most recent call last):" not in text:
        return text
    # A worker's error quotes source lines. Only what follows the last of them is the message.
    lines = text.rstrip().splitlines()
    last_frame = max((i for i, line in enumerate(lines) if line.startswith('  File "')), default=0)
    return "\n".join(line for line in lines[last_frame + 1 :] if not line.startswith(" "))


def _own_cause(error: BaseException) -> Cause | None:
    text = _own_text(error)
    found = next((cause for cause, pattern in _RULES.items() if pattern.search(text)), None)
    if found is Cause.DEVICE_LOST or type(error).__name__ == "DistBackendError":
        return Cause.DEVICE_LOST
    if any(pattern.search(text) for pattern in _user_patterns.values()):
        return Cause.OUT_OF_MEMORY
    if found is not Cause.OTHER and isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Cause.OUT_OF_MEMORY
    # XLA and batch normalization raise ValueError. Any other that speaks of memory is the user's own.
    if isinstance(error, ValueError) and found is not Cause.TOO_SMALL and "RESOURCE_EXHAUSTED" not in text:
        return None
    return found if isinstance(error, RuntimeError | ValueError) else None
