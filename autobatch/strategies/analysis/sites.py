"""Which line of the user's code called an operator."""

from __future__ import annotations

import dis
import sys
from bisect import bisect_right
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

_METRICS = "torchmetrics."
# These branch on the batch without changing the result: they leave out an attention mask that hides nothing, stop
# generating once every row has ended, assert that shapes match, or add to a metric's totals. bitsandbytes calls the
# same kernel from another line when gradients are off, as they are inside a reentrant checkpoint.
_HARMLESS = (
    "bitsandbytes.autograd.",
    "transformers.utils.import_utils",
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
    "transformers.integrations.sdpa_attention",
    "transformers.generation.",
    _METRICS,
)


class Site(NamedTuple):
    """One call in the innermost code that is not torch's own."""

    code: CodeType
    instruction: int
    line: int
    is_harmless: bool
    is_in_metric: bool = False  # and so harmless only as long as the metric's value is not used
    inner_line: int = 0  # of a `__torch_function__` that the call went through

    def __str__(self) -> str:
        return f"{self.code.co_filename}, line {self.line}"


@cache
def _is_passed_over(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "contextlib", "einx") or module.startswith(
        (
            "autobatch.strategies",
            "autobatch.torch_internals",
            "autobatch.patching",
            "autobatch.state",
            "autobatch.distributed",
            "autobatch.integrations.deferred",
            "autobatch.integrations.transformers",
            "autobatch.memory.counter",
            "autobatch.search.shapes",
            "autobatch.search.cuda_kernels",
        )
    )


def current_site() -> Site:
    return _site_from(sys._getframe(1))


def _site_from(frame: FrameType) -> Site:
    while _is_passed_over(module := frame.f_globals.get("__name__") or "") and frame.f_back is not None:
        frame = frame.f_back
    if not module and frame.f_back is not None and (frame.f_back.f_globals.get("__name__") or "").startswith("einx."):
        return _site_from(frame.f_back)  # einx writes a new function for each shape
    if frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        # Every operator on a tensor subclass passes through here, so only the caller tells them apart.
        return _site_from(frame.f_back)._replace(inner_line=frame.f_lineno or 0)
    instruction = bisect_right(_instruction_starts(frame.f_code), frame.f_lasti)
    is_harmless = module.startswith(_HARMLESS)
    return Site(
        frame.f_code, instruction, frame.f_lineno or 0, is_harmless, is_harmless and module.startswith(_METRICS)
    )


@lru_cache(maxsize=4096)
def _instruction_starts(code: CodeType) -> list[int]:
    """`PRECALL` and its `CALL` count as one, because Python 3.11 moves a call between them once the code is hot."""
    return [each.offset for before, each in pairwise(dis.get_instructions(code)) if before.opname != "PRECALL"]


def is_in_compiled_code() -> bool:
    """Whether a function given to `torch.compile` is running, compiled or not."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def is_wrappers_own() -> bool:
    """Whether DDP or FSDP called the operator for its own buffers, and not the module that it wraps."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_passed_over(module := frame.f_globals.get("__name__") or ""):
        if module.startswith(("torch.distributed.fsdp", "torch.nn.parallel")):
            return True
        if module.startswith("torch.nn.modules"):
            return False
        frame = frame.f_back
    return False


def is_dtensors_own() -> bool:
    """Whether DTensor called the operator, to move a tensor between placements."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_passed_over(module := frame.f_globals.get("__name__") or ""):
        if module.startswith("torch.distributed.tensor"):
            return True
        frame = frame.f_back
    return False
