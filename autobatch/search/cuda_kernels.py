"""Making CPU tensors go through the kernels and casts that CUDA would choose, as far as those differ in memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from autobatch.data.structure import map_leaves
from autobatch.memory.storages import dense_parts
from autobatch.patching import patched
from autobatch.torch_internals import efficient_attention, flash_attention, inside_backward, is_fake

_HALF = (torch.float16, torch.bfloat16)
# CUDA's autocast runs these in float32, and the CPU's does not.
_FLOAT32 = {"softmax", "log_softmax", "logsumexp", "layer_norm", "group_norm", "rms_norm", "norm", "normalize"}
_FLOAT32 |= {"sum", "cumsum", "cumprod", "pow", "__pow__", "exp", "expm1", "log", "log1p", "rsqrt", "reciprocal"}
_FLOAT32 |= {"softplus", "cosine_similarity", "interpolate"}
_BIAS_ALIGNMENT, _LARGEST_FLASH_HEAD, _EFFICIENT_ALIGNMENT_BYTES = 8, 256, 16


@contextmanager
def as_on_cuda() -> Iterator[None]:
    """Inside it, "cuda" also means the CPU, so that code which names its device runs as it is."""
    begin_autocast = torch.autocast.__init__

    def on_cpu(
        self: torch.autocast, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any
    ) -> None:
        begin_autocast(self, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)

    with (
        mock.patch.object(torch.autocast, "__init__", on_cpu),
        _CudaKernels(),
        inside_backward(_CudaKernels),
        updates_as_on_cuda(),
        _without_mkldnn(),
    ):
        yield


@contextmanager
def _without_mkldnn() -> Iterator[None]:
    """On fake tensors, its LSTM reports none of what it keeps for backward."""
    was_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled


def updates_as_on_cuda() -> RemovableHandle:
    """There, an optimizer updates all parameters at once unless it is told otherwise. With fake ones it would not."""

    def use_foreach(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused") and any(map(is_fake, parts_of(group))):
                group["foreach"] = True

    def parts_of(group: dict[str, Any]) -> Iterator[Tensor]:
        return (part for parameter in group["params"] for part in dense_parts(parameter))

    return register_optimizer_step_pre_hook(use_foreach)


class _CudaKernels(TorchFunctionMode):
    """Redirects the functions whose CUDA kernels keep other tensors for backward."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to:
            args = tuple(map(_on_cpu, args))
        if func is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            # A mode is off inside what it redirects. With this one on again, the function must not hand itself back.
            with self, patched(functional, "has_torch_function", lambda _: False):
                return func(*args, **kwargs)
        if func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        if func is functional.cross_entropy and not (args[1:2] or [kwargs["target"]])[0].is_floating_point():
            return _cross_entropy(*args, **kwargs)
        if getattr(func, "__name__", "") in _FLOAT32 and not kwargs.get("dtype"):
            args, kwargs = map_leaves(lambda x: x.float() if getattr(x, "dtype", None) in _HALF else x, (args, kwargs))
        return func(*args, **kwargs)


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _cross_entropy(scores: Tensor, target: Tensor, **options: Any) -> Tensor:
    """CUDA's autocast takes the softmax in the scores' own precision, and only then goes to float32."""
    if options.pop("label_smoothing", 0):
        return functional.cross_entropy(scores, target, label_smoothing=0.1, **options)
    return functional.nll_loss(scores.log_softmax(min(1, scores.ndim - 1)).float(), target, **options)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Flash attention where CUDA can use it, else the memory-efficient kernel, and else the whole matrix."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value = (each.to(dtype) for each in (query, key, value))
        attn_mask = attn_mask.to(dtype) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    if attn_mask is None and _suits_flash(query, value):
        return flash_attention(query, key, value, dropout_p, is_causal)
    if not _suits_efficient(query, value):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, **options
            )
    if (bias := attn_mask) is not None:
        bias = query.new_zeros(bias.shape) if bias.dtype == torch.bool else bias
        if extra := -bias.shape[-1] % _BIAS_ALIGNMENT:
            bias = functional.pad(bias, (0, extra))[..., :-extra]
        bias = bias.expand(*query.shape[:-1], key.shape[-2])
    return efficient_attention(query, key, value, bias, dropout_p, is_causal)


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    has_right_heads = query.ndim == 4 and query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    return has_right_heads and query.dtype in _HALF and torch.backends.cuda.flash_sdp_enabled()


def _suits_efficient(query: Tensor, value: Tensor) -> bool:
    is_aligned = not any(each.shape[-1] * each.itemsize % _EFFICIENT_ALIGNMENT_BYTES for each in (query, value))
    has_right_heads = query.ndim == 4 and query.shape[1] == value.shape[1] and is_aligned
    return has_right_heads and query.dtype != torch.float64 and torch.backends.cuda.mem_efficient_sdp_enabled()
