"""The operators that are known to treat rows apart, and under which conditions. All others count as unknown."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result is the input, perhaps in other memory or another precision.
COPIES = _names("clone detach alias _to_copy contiguous _pin_memory")
WAITS = _names("_c10d_functional::wait_tensor _c10d_functional::_wrap_tensor_autograd")
WRITTEN_OUTSIDE = "a write outside torch"  # stands in a trace for what no operator did
# How many elements these give or take depends on their inputs' values.
SHAPED_BY_VALUES = _names(
    "index nonzero masked_select masked_scatter unique_dim unique_consecutive _unique _unique2 bincount "
    "repeat_interleave"
)
# The elements keep their order, and only the shape changes.
RESHAPES = _names("view _unsafe_view _reshape_alias reshape squeeze unsqueeze")
PERMUTATIONS = _names("permute transpose t")
COMPARISONS = _names("gt ge lt le eq ne")
# The result does not depend on the values of any input.
FACTORIES = _names(
    "zeros ones full scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full zero _efficientzerotensor"
)
# Forward-mode differentiation asks these. They read no values.
SHAPE_COMPARISONS = _names("is_same_size _has_same_storage_numel")
UNINITIALIZED = _names("empty empty_like new_empty empty_strided new_empty_strided")
RANDOM_FACTORIES = _names("rand randn randint rand_like randn_like randint_like uniform exponential random geometric")
CUDNN_SEEDING = _names("empty random _local_scalar_dense _cudnn_init_dropout_state")
OVERWRITES = _names("copy fill zero uniform exponential random geometric")
# Beside those that torch tags as pointwise.
POINTWISE = _names(
    "copy fill masked_fill where native_dropout bernoulli normal poisson hardswish hardsigmoid hardtanh leaky_relu elu "
    "celu softplus softshrink hardshrink mish silu gelu threshold log_sigmoid_forward _prelu_kernel floor_divide rsub "
    "polar complex view_as_real view_as_complex __and__ __or__ __xor__ __iand__ __ior__ __lshift__ __rshift__ "
    "leaky_relu_backward elu_backward softplus_backward hardtanh_backward _conj "
    "fake_quantize_per_tensor_affine_cachemask"
)
# These are pointwise, and then reduced as their `reduction` argument says.
POINTWISE_LOSSES = _names(
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss"
)
CLASS_LOSSES = _names("nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward")
# These work along their `dim` or `dims`, or along all dimensions if that is empty, and treat the others apart.
ALONG_DIMS = _names(
    "_is_all_true _is_any_true "
    "sum nansum mean prod amax amin max min argmax argmin any all count_nonzero logsumexp var std var_mean std_mean "
    "linalg_vector_norm norm median kthvalue aminmax _softmax _safe_softmax _log_softmax cumsum cumprod cummax cummin "
    "logcumsumexp sort topk flip roll glu select slice split split_with_sizes unsafe_split unbind unfold cat stack "
    "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill linalg_cross "
    "_fft_r2c _fft_c2r _fft_c2c _softmax_backward_data _log_softmax_backward_data diagonal"
)
MATRIX_PRODUCTS = _names("mm addmm bmm baddbmm mv addmv dot _addmm_activation")
# These multiply their first argument by a quantized weight, as in QLoRA.
QUANTIZED_LINEARS = _names("bitsandbytes::gemm_4bit")
# The first dimension of these is the batch.
_BATCH_FIRST = _names(
    "convolution _convolution native_group_norm grid_sampler_2d grid_sampler_3d cudnn_grid_sampler im2col col2im "
    "affine_grid_generator channel_shuffle _thnn_fused_lstm_cell _thnn_fused_gru_cell _native_multi_head_attention "
    "_transformer_encoder_layer_fwd"
)
# How many trailing dimensions these work along.
_TRAILING = {
    **dict.fromkeys(("embedding", "isin", "bucketize"), 0),
    **dict.fromkeys(("multinomial", "searchsorted", "diag_embed", "reflection_pad1d", "replication_pad1d"), 1),
    **dict.fromkeys(("tril", "triu", "linalg_inv_ex", "linalg_cholesky_ex", "_linalg_det", "_linalg_slogdet"), 2),
    **dict.fromkeys(("_linalg_eigh", "_linalg_svd", "linalg_qr", "reflection_pad2d", "replication_pad2d"), 2),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle", "reflection_pad3d", "replication_pad3d"), 3),
}


def is_batch_norm(name: str) -> bool:
    return "batch_norm" in name and "backward" not in name


def keeps_rows_apart(name: str, arguments: Mapping[str, Any], argument: str, axis: int, ndim: int) -> bool | None:
    """For an operator with a fixed layout: whether rows on this axis of this argument stay apart. None if unknown."""
    is_first = argument == next(iter(arguments))
    if name in _TRAILING:
        return axis < ndim - _TRAILING[name] and argument not in ("weight", "test_elements", "boundaries")
    if name in _BATCH_FIRST:
        return axis == 0 and "weight" not in argument and "bias" not in argument
    if name in QUANTIZED_LINEARS:
        return is_first and axis < ndim - 1
    if "pool" in name or "upsample" in name:
        return axis < ndim - (3 if "3d" in name else 1 if "1d" in name else 2) and "fractional" not in name
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return is_first and axis < ndim - len(arguments["normalized_shape"])
    if name == "constant_pad_nd":
        return not any(arguments["pad"][2 * (ndim - 1 - axis) :][:2])
    if is_batch_norm(name):  # instance normalization is this, with the rows among the channels
        is_training = arguments.get("training", name == "_batch_norm_with_update")
        return (axis == 1 if is_first else True) if is_training else is_first and axis != 1
    if name.startswith("_scaled_dot_product"):  # fewer heads of keys would be dealt out among the queries by place
        return axis < ndim - 2 and arguments["key"].shape[axis] in (1, arguments["query"].shape[axis])
    if name == "_cdist_forward":
        return axis < ndim - 1
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn"):
        is_batch_first = name != "mkldnn_rnn_layer" and arguments["batch_first"]
        if is_first:
            return ndim == 3 and axis == (0 if is_batch_first else 1)
        return argument.startswith(("hx", "cx")) and axis == ndim - 2
    if name == "_ctc_loss":
        return len(arguments["targets"].shape) == 2 and axis == (1 if is_first else 0)
    return None


def mode_of(name: str, arguments: Mapping[str, Any]) -> object:
    """The arguments that turn an operator which keeps rows apart into one that does not."""
    return arguments.get("training") if is_batch_norm(name) else arguments.get("reduction")
