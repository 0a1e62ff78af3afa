"""Resetting `DistributedDataParallel`, through its private names."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autobatch.distributed.wrapper import Slot, Wrapper
from autobatch.errors import UnsupportedError
from autobatch.patching import patched
from autobatch.torch_internals import OperatorMode, gradient_hooks_of, require

# Kept apart from the reducer, which is gone if memory runs out during a reset.
_reduced_by = WeakKeyDictionary[nn.Module, list[Tensor]]()


class Ddp(Wrapper):
    """One `DistributedDataParallel` module."""

    def __init__(self, root: Any) -> None:
        super().__init__(root)
        require(
            root,
            "_build_params_for_reducer _ddp_init_helper _set_static_graph "
            "_remove_autograd_hooks _has_rebuilt_buckets _comm_hooks _delay_all_reduce_params _module_parameters "
            "require_forward_param_sync mixed_precision _get_ddp_logging_data _join_config._replace "
            "_pre_forward _post_forward",
        )
        require(dist, "_register_comm_hook Reducer._autograd_hook Logger._set_comm_hook_name")
        require(dist, "Reducer._get_zeros_like_grad_buckets")
        for feature, in_use in (
            ("delay_all_reduce_named_params", root._delay_all_reduce_params),
            ("mixed_precision (use torch.autocast)", root.mixed_precision is not None),
            ("an optimizer in backward", _updates_in_backward(root)),
        ):
            if in_use:
                raise UnsupportedError(f"autobatch cannot reset a DDP model that uses {feature}.")
        if root not in _reduced_by:
            _reduced_by[root] = _parameters_in_reducer(root)
        self._parameters = _reduced_by[root]

    def reset(self) -> None:
        """Build a new reducer. Resetting the old one leaves ranks with different buckets, and races with reductions."""
        ddp = self.root
        if ddp.reducer is not None:  # None if memory ran out in the last reset
            _replace_builtin_hook(ddp)
            ddp._remove_autograd_hooks()
            ddp.reducer = ddp.logger = None
        name_of = {parameter: name for name, parameter in ddp.module.named_parameters()}
        names = {index: name_of.get(parameter, "") for index, parameter in enumerate(self._parameters)}
        with _unfrozen(self._parameters):
            ddp._ddp_init_helper(self._parameters, self._are_sparse(), names, ddp.static_graph)
        ddp._has_rebuilt_buckets = False
        ddp.require_forward_param_sync = True  # or only some ranks would broadcast their buffers
        if ddp.static_graph:
            ddp.static_graph = False
            with warnings.catch_warnings():  # its advice on find_unused_parameters was given at construction
                warnings.simplefilter("ignore")
                ddp._set_static_graph()
        for hook, state in ddp._comm_hooks:
            ddp.logger._set_comm_hook_name(hook.__qualname__)
            dist._register_comm_hook(self.root.reducer, state, hook)
        self.helpers_restored()

    def _are_sparse(self) -> list[bool]:
        tables = [each for each in self.root.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        sparse = {parameter for each in tables if each.sparse for parameter in each.parameters(recurse=False)}
        return [parameter in sparse for parameter in self._parameters]

    def helpers_restored(self) -> None:
        for state in self.stateful_helpers():
            _forget_buckets(state)

    def gradient_slots(self) -> Iterator[Slot]:
        yield self.root, "require_forward_param_sync"

    def gradients_restored(self) -> None:
        if self.root.find_unused_parameters and not self.root.static_graph:
            # The old reducer knew these as used under no_sync. The new one would leave them unreduced.
            for index, parameter in enumerate(self._parameters):
                if parameter.grad is not None:
                    self.root.reducer._autograd_hook(index)

    def process_groups(self) -> list[Any]:
        return [self.root.process_group]

    def ranks_spanned(self) -> int:
        return int(self.root.process_group.size())

    def stateful_helpers(self) -> list[object]:
        return [state for _, state in self.root._comm_hooks]

    def hooks_on_each_micro_batch(self) -> list[Any]:
        return [hook for hook, _ in self.root._comm_hooks if self.root.static_graph]

    def deferred_sync(self) -> AbstractContextManager[object]:
        # torch cannot record a static graph from a first pass under no_sync.
        return nullcontext() if self.root.static_graph else self.root.no_sync()

    @property
    def is_joinable(self) -> bool:
        """Whether it is used with `join()`, so that other ranks may have run out of batches."""
        return bool(self.root._join_config.enable)

    def can_reduce_afterwards(self) -> bool:
        has_hooks = any(any(gradient_hooks_of(parameter)) for parameter in self._parameters)
        return not (self.root.static_graph or any(self._are_sparse()) or has_hooks)

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """Make the wrapper only call its module, with no collective and no change to its reducer."""
        ddp = self.root
        with (
            patched(ddp, "_join_config", ddp._join_config._replace(enable=False)),
            patched(ddp, "require_forward_param_sync", False),
            patched(ddp, "reducer", SimpleNamespace(_rebuild_buckets=bool)),
            patched(ddp, "static_graph", False),
            patched(ddp, "find_unused_parameters", False),
            ddp.no_sync(),
        ):
            yield

    @contextmanager
    def reducing_afterwards(self) -> Iterator[None]:
        """Issue the collectives of one iteration, before and after the block, whatever is run inside it."""
        ddp = self.root
        with torch.enable_grad():
            ddp._pre_forward(None)
        with self.left_alone():
            yield
        with torch.enable_grad():
            zero = sum(p.sum() * 0 for p in ddp.parameters() if p.requires_grad and p.grad is not None)
            ddp._post_forward(zero).backward()

    def will_broadcast_buffers(self) -> bool:
        return bool(self.root.will_sync_module_buffers())

    def broadcast_buffers(self) -> None:
        """As a forward pass without gradients does, after which the next has no need to."""
        with torch.no_grad():
            self.root._post_forward(self.root._pre_forward(None))


def _updates_in_backward(ddp: Any) -> bool:
    """Torch's hooks that overlap the update with the reduction would update in trials and in failed attempts."""
    homes = (getattr(hook, "__module__", "").rpartition(".")[2] for hook, _ in ddp._comm_hooks)
    has_hook = not {"optimizer_overlap_hooks", "ddp_zero_hook"}.isdisjoint(homes)
    return has_hook or any(hasattr(each, "_in_backward_optimizers") for each in ddp._module_parameters)


def _parameters_in_reducer(ddp: Any) -> list[Tensor]:
    """Those that required gradients when the model was wrapped. One that is frozen now may be unfrozen again."""
    try:
        with OperatorMode(lambda _, args, __: args[0]):  # so that the zeros are not allocated
            buckets = ddp.reducer._get_zeros_like_grad_buckets()
    except RuntimeError:  # a bucket for a sparse gradient has no tensor until its first backward pass
        return list(ddp._build_params_for_reducer()[0])
    held = {parameter for bucket in buckets for parameter in bucket.parameters()}
    return [each for each in dict.fromkeys([*ddp._module_parameters, *ddp.parameters()]) if each in held]


@contextmanager
def _unfrozen(parameters: list[Tensor]) -> Iterator[None]:
    frozen = [each.requires_grad_() for each in parameters if not each.requires_grad]
    try:
        yield
    finally:
        for each in frozen:
            each.requires_grad_(False)


def _replace_builtin_hook(ddp: Any) -> None:
    """DDP keeps no record of a C++ hook but its name, so the equivalent Python hook takes its place."""
    name = ddp._get_ddp_logging_data().get("comm_hook", "")
    if name.startswith("BuiltinCommHookType.") and not ddp._comm_hooks:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{name.rpartition('.')[2].lower()}_hook")
        ddp._comm_hooks.append((hook, ddp.process_group))


def _forget_buckets(state: Any) -> None:
    """PowerSGD keeps tensors by bucket. Let it reduce exactly for the two steps in which new buckets settle."""
    if hasattr(state, "start_powerSGD_iter"):
        state.iter = max(0, min(state.iter, state.start_powerSGD_iter - 2))
        state.error_dict, state.p_memory_dict, state.q_memory_dict = {}, {}, {}
