"""Resetting `fully_shard`, which shards each parameter as a DTensor, through its private names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from autobatch.distributed.wrapper import Slot, Wrapper
from autobatch.memory.backends import memory_of
from autobatch.torch_internals import require


class Fsdp2(Wrapper):
    """The outermost module given to `fully_shard`, with all the units inside it."""

    def __init__(self, root: Any) -> None:
        super().__init__(root)
        require(root, "_get_fsdp_state")
        states = (module._get_fsdp_state() for module in root.modules() if isinstance(module, FSDPModule))
        self._states = list({id(state): state for state in states}.values())
        self._groups = [group for state in self._states for group in _groups_of(state)]
        for state in self._states:
            require(state, "_lazy_init _is_root _training_state _modules_to_run_forward _comm_ctx")
            require(
                state, "_device _modules _state_ctx.iter_forward_root _state_ctx.post_backward_final_callback_queued"
            )
        for group in self._groups:
            require(
                group,
                "fsdp_params _training_state _sharded_state _all_gather_result _post_reduce_event _all_reduce_state "
                "_reshard_after_forward_event _partial_reduce_output _post_forward_indices _reshard_after_forward",
            )
            require(group, "_all_reduce_hook _reduce_scatter_comm")
            for parameter in group.fsdp_params:
                require(parameter, "to_sharded sharded_param unsharded_accumulated_grad _orig_size")
                require(type(parameter), "unsharded_param")

    def initialize(self) -> None:
        # A container such as a ModuleList never runs, and the first unit that does becomes the root.
        if len(self._states[0]._modules) == 1:
            self._states[0]._lazy_init()

    def reset(self) -> None:
        """The public `reset_iter_state()` keeps some of the failed step's gradients, and older releases lack it."""
        for group in self._groups:
            if work := getattr(group._all_gather_result, "all_gather_work", None):
                work.wait()
        memory_of(self.compute_device()).synchronize()  # side streams may still use the buffers that are freed here
        for state in self._states:
            state._training_state = type(state._training_state).IDLE
            state._modules_to_run_forward.clear()
            state._state_ctx.iter_forward_root = None
            state._state_ctx.post_backward_final_callback_queued = False
            _clear_communication(state._comm_ctx)
        for group in self._groups:
            _reset_group(group)

    def gradient_slots(self) -> Iterator[Slot]:
        for group in self._groups:
            yield group, "_partial_reduce_output"
            for parameter in group.fsdp_params:
                yield from ((parameter.sharded_param, "grad"), (parameter, "unsharded_accumulated_grad"))
                if hasattr(parameter, "_unsharded_param"):
                    yield parameter._unsharded_param, "grad"

    def process_groups(self) -> list[Any]:
        meshes = {id(group.mesh_info.mesh): group.mesh_info.mesh for group in self._groups}
        return [process_group for mesh in meshes.values() for process_group in mesh.get_all_groups()]

    def ranks_spanned(self) -> int:
        return int(max((group.mesh_info.mesh.size() for group in self._groups), default=1))

    def compute_device(self) -> torch.device:
        device: torch.device = self._states[0]._device
        return device

    def gathered_bytes(self) -> int:
        kept = sum(_gathered_bytes(group) for group in self._groups if not group._reshard_after_forward)
        passing = sorted(_gathered_bytes(group) for group in self._groups if group._reshard_after_forward)
        return kept + sum(passing[-2:])

    def hooks_on_each_micro_batch(self) -> list[Any]:
        return [hook for group in self._groups for hook in (group._all_reduce_hook, group._reduce_scatter_comm) if hook]

    def unit_bytes(self) -> list[int]:
        return [_gathered_bytes(group) for group in self._groups]


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    require(state, "_fsdp_param_group")
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _clear_communication(context: Any) -> None:
    """The context has these only once it has run, and which of them depends on the release."""
    for name in ("all_gather_state", "reduce_scatter_state"):
        if hasattr(context, name):
            setattr(context, name, None)
    for name in ("post_forward_order", "reduce_scatter_states", "_last_post_reduce_events"):
        getattr(context, name, []).clear()


def _reset_group(group: Any) -> None:
    group._all_gather_result = group._all_reduce_state = group._partial_reduce_output = None
    group._post_reduce_event = group._reshard_after_forward_event = None
    group._post_forward_indices.clear()
    group._training_state = type(group._training_state).IDLE
    for parameter in group.fsdp_params:
        # Whatever the group's own state says: it changes only when a whole unshard has succeeded.
        parameter.to_sharded()
        parameter.sharded_param.grad = parameter.unsharded_accumulated_grad = None
        parameter.grad_offload_event = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
        if getattr(parameter, "_sharded_post_forward_param", None) is not None:
            parameter._sharded_post_forward_param = parameter._sharded_post_forward_param_data = None
    group._sharded_state = type(group._sharded_state).SHARDED


def _gathered_bytes(group: Any) -> int:
    dtype = group.mp_policy.param_dtype
    return sum(p._orig_size.numel() * (dtype or p.sharded_param.dtype).itemsize for p in group.fsdp_params)
