"""Resetting `FullyShardedDataParallel`, the wrapper with flat parameters, through its private names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp

from autobatch.distributed.wrapper import Slot, Wrapper
from autobatch.memory.backends import memory_of
from autobatch.torch_internals import require

_GATHERED = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")
# These come and go during a step, so an idle model cannot show that they exist. The class declares them.
_TRANSIENT = "_saved_grad_shard _post_backward_hook_state _local_shard _tensors"


class Fsdp1(Wrapper):
    """The outermost `FullyShardedDataParallel` module, with all the units inside it."""

    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self._states: list[Any] = fsdp.FullyShardedDataParallel.fsdp_modules(root)
        require(fsdp, "_runtime_utils._lazy_init")
        require(
            type("FlatParameter", (), dict(fsdp.FlatParameter.__annotations__))(), " ".join([_TRANSIENT, *_GATHERED])
        )
        for state in self._states:
            require(state, "_handle _is_root _comm_hook _exec_order_data training_state compute_device")
            require(state._exec_order_data, "_iter handles_pre_forward_order handles_post_forward_order")
        self._handles = [state._handle for state in self._states if state._handle is not None]
        for handle in self._handles:
            require(
                handle,
                "_training_state _prefetched _needs_pre_forward_unshard _needs_pre_backward_unshard "
                "_pre_forward_order_index _post_forward_index _use_sharded_flat_param _uses_param_mixed_precision "
                "_reset_flat_param_grad_info_if_needed _fwd_bwd_param_dtype _offload_params "
                "flat_param._unpadded_unsharded_size flat_param._param_infos flat_param._shared_param_infos",
            )

    def initialize(self) -> None:
        self._undo_partial_set_up()
        fsdp._runtime_utils._lazy_init(self.root, self.root)

    def _undo_partial_set_up(self) -> None:
        """If memory ran out in the lazy set-up, it would not run again."""
        if not all(_is_initialized(handle) for handle in self._handles):
            for state in self._states:
                state._is_root = None

    def reset(self) -> None:
        """Reset every unit by hand. FSDP's own final callback raises, or keeps memory, after many kinds of failure."""
        memory_of(self.compute_device()).synchronize()  # side streams may still use the buffers that are freed here
        self._undo_partial_set_up()
        for state in self._states:
            state.training_state = type(state.training_state).IDLE
            state._post_backward_callback_queued = False
            # Ranks that stopped at different points of their first step would prefetch in different orders.
            order = state._exec_order_data
            order._iter = order.current_order_index = 0
            order.handles_pre_forward_order.clear()
            order.handles_post_forward_order.clear()
        for handle in self._handles:
            _reshard(handle)
            _drop_gradients(handle.flat_param)

    def gradient_slots(self) -> Iterator[Slot]:
        for handle in self._handles:
            # With use_orig_params, zero_grad() leaves the flat gradient behind until the next forward pass.
            handle._reset_flat_param_grad_info_if_needed()
            yield from ((handle.flat_param, name) for name in ("grad", "_saved_grad_shard", "_is_grad_none_mask"))

    def process_groups(self) -> list[Any]:
        groups = (getattr(state, name, None) for state in self._states for name in ("process_group", "_inter_node_pg"))
        return [group for group in groups if group is not None]

    def ranks_spanned(self) -> int:
        replicas = getattr(self.root, "_inter_node_pg", None)
        return int(self.root.process_group.size() * (replicas.size() if replicas is not None else 1))

    def compute_device(self) -> torch.device:
        device: torch.device = self.root.compute_device
        return device

    def gathered_bytes(self) -> int:
        own = self.root._handle
        units = sorted(_gathered_bytes(handle) for handle in self._handles if handle is not own)
        keeps_all = "GRAD_OP" in self.root.sharding_strategy.name or "ZERO2" in self.root.sharding_strategy.name
        return (_gathered_bytes(own) if own else 0) + sum(units if keeps_all else units[-2:])

    def unit_bytes(self) -> list[int]:
        return [_gathered_bytes(handle) for handle in self._handles]

    def hooks_on_each_micro_batch(self) -> list[Any]:
        return [state._comm_hook for state in self._states if state._comm_hook and not self._defers_sync()]

    def deferred_sync(self) -> AbstractContextManager[object]:
        no_sync: Callable[[], AbstractContextManager[object]] = self.root.no_sync
        return no_sync() if self._defers_sync() else nullcontext()

    def _defers_sync(self) -> bool:
        if any(handle._offload_params for handle in self._handles):
            return True  # otherwise each micro-batch's gradient would overwrite the last on the host
        # Under no_sync a sharded unit keeps its whole gradient, and a mixed-precision one sums in low precision.
        costs = any(handle.uses_sharded_strategy or handle._uses_param_mixed_precision for handle in self._handles)
        return bool(self.root._is_root) and not costs


def weights_flattened_by(unit: Any) -> list[tuple[nn.Module, str]]:
    """The modules and names under which the unit keeps setting views of its flat parameter."""
    flat_param = unit._handle and unit._handle.flat_param
    infos = [] if flat_param is None else [*flat_param._param_infos, *flat_param._shared_param_infos]
    return [(each.module, each.param_name) for each in infos]


def _is_initialized(handle: Any) -> bool:
    sharded, mixed = handle.uses_sharded_strategy, handle._uses_param_mixed_precision
    needed = {
        "_local_shard": True,
        "_cpu_grad": handle._offload_params,
        "_mp_shard": mixed,
        "_full_param_padded": sharded,
        "_full_prec_full_param_padded": sharded and mixed,
    }
    return all(hasattr(handle.flat_param, name) for name, is_needed in needed.items() if is_needed)


def _reshard(handle: Any) -> None:
    flat_param = handle.flat_param
    handle._training_state = type(handle._training_state).IDLE  # first: resharding depends on it
    handle._prefetched = handle._ran_pre_backward_hook = False
    handle._needs_pre_forward_unshard = handle._needs_pre_backward_unshard = False
    handle._pre_forward_order_index = handle._post_forward_index = None
    if hasattr(flat_param, "_local_shard"):
        handle._use_sharded_flat_param()
    for name in _GATHERED:
        if hasattr(flat_param, name):
            getattr(flat_param, name).untyped_storage().resize_(0)


def _drop_gradients(flat_param: Any) -> None:
    flat_param.grad = None
    flat_param._post_backward_called = False
    vars(flat_param).pop("_saved_grad_shard", None)
    if hook_state := vars(flat_param).pop("_post_backward_hook_state", None):
        hook_state[-1].remove()
    if flat_param._tensors is not None:  # views from the failed forward pass, which hold its graph
        flat_param._tensors = [None] * len(flat_param._tensors)


def _gathered_bytes(handle: Any) -> int:
    if not handle.uses_sharded_strategy:
        return 0
    return int(handle.flat_param._unpadded_unsharded_size.numel() * handle._fwd_bwd_param_dtype.itemsize)
