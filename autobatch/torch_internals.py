"""The private torch names that every model needs, and the check that a private name still exists.

Those of CUDA, the profiler, collectives, DDP and FSDP are each in a file of their own.
"""

from __future__ import annotations

import importlib
import logging
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from autobatch.errors import UnsupportedError
from autobatch.patching import patched


def require(owner: object, names: str) -> None:
    """Refuse a torch that lacks any of these names, which may have dots. Half a reset would give wrong weights."""
    for name in names.split():
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise UnsupportedError(
                f"autobatch relies on {getattr(owner, '__name__', type(owner).__name__)}.{name}, a private name that "
                f"torch {torch.__version__} does not have. Upgrade autobatch, or use a torch that it lists as tested."
            ) from None


require(torch, "_C._has_storage _C._storage_Use_Count _C.DisableTorchFunction nn.modules.batchnorm._BatchNorm")
require(torch.utils, "_python_dispatch.TorchDispatchMode _python_dispatch.is_traceable_wrapper_subclass")
require(torch.utils, "_python_dispatch._get_current_dispatch_mode")
require(torch.utils, "_python_dispatch.is_in_any_mode_without_ignore_compile_internals")
require(torch._C, "_get_dispatch_mode _TorchDispatchModeKey.FAKE _autograd._get_current_graph_task_keep_graph")
require(torch._C, "_autograd._top_saved_tensors_default_hooks")
require(torch._C, "DisableTorchFunctionSubclass _EnableTorchFunction _is_torch_function_enabled")
require(torch, "autograd._get_sequence_nr autograd.forward_ad._current_level _C._are_functorch_transforms_active")
require(torch.nn.utils, "parametrize._cache")
require(Tensor, "_version _fix_weakref _base _indices _values _backward_hooks _post_accumulate_grad_hooks")
require(type("Function", (torch.autograd.Function,), {}), "_backward_cls._forward_cls")
require(UntypedStorage, "_cdata")
require(torch.ops.aten.add.Tensor, "_schema")
require(nn.Module(), "_modules _parameters _buffers")
require(nn.Module(), "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks")
require(nn.modules.module, "_global_backward_hooks _global_backward_pre_hooks")

HookTable = dict[int, Callable[..., Any]]  # by the ids of the hooks' handles, which only grow
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
has_storage = torch._C._has_storage
is_wrapper_subclass = torch.utils._python_dispatch.is_traceable_wrapper_subclass
does_mode_forbid_compiling = torch.utils._python_dispatch.is_in_any_mode_without_ignore_compile_internals
without_torch_function = torch._C.DisableTorchFunction
# The next three are about the `__torch_function__` of tensor subclasses.
without_subclasses, with_subclasses = torch._C.DisableTorchFunctionSubclass, torch._C._EnableTorchFunction
are_subclasses_on = torch._C._is_torch_function_enabled
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph  # by the backward pass that is running
nodes_made: Callable[[], int] = torch.autograd._get_sequence_nr  # by autograd on this thread, so far
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
# A module's own dictionaries. Reading them is many times faster than its iterators.
submodules_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
own_parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")


def is_inside_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Their tensors are invalid once it has ended."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def current_saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]:
    """The innermost pair that packs and unpacks what autograd saves. There must be one."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def clear_parametrization_cache() -> None:
    """Forget the weights that were worked out under `parametrize.cached()`."""
    torch.nn.utils.parametrize._cache.clear()


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, also if it is not coalesced."""
    return tensor._indices(), tensor._values()


def held(tensor: Tensor) -> Tensor:
    """For a tensor from the garbage collector. Older torches would free it under us if only C++ had held it."""
    tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor


def use_count(storage: UntypedStorage) -> int:
    """How many tensors use the storage."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def forward_hooks_by_id(module: nn.Module) -> HookTable:
    return {**module._forward_pre_hooks, **module._forward_hooks}


def backward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's, and those on the gradients of its own parameters."""
    on_weights = [each._backward_hooks for each in module._parameters.values() if each is not None]
    tables = filter(None, (module._backward_pre_hooks, module._backward_hooks, *on_weights))
    return [hook for table in tables for hook in table.values()]


def backward_hook_tables_of(module: nn.Module) -> list[HookTable]:
    """The module's own, and those whose hooks run for every module."""
    source = nn.modules.module
    own = module._backward_pre_hooks, module._backward_hooks
    return list(filter(None, (*own, source._global_backward_pre_hooks, source._global_backward_hooks)))


def hook_tables_of_module(module: nn.Module) -> list[HookTable]:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return list(filter(None, tables))


def hook_tables_of_tensor(tensor: Tensor) -> list[HookTable]:
    return list(filter(None, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)))


def scaler_stages(scaler: Any) -> dict[int, Any]:
    """Where an enabled gradient scaler notes which optimizers it has unscaled or stepped."""
    require(scaler, "_per_optimizer_states")
    stages: dict[int, Any] = scaler._per_optimizer_states
    return stages


def dynamo() -> Any:
    """The compiler behind `torch.compile`, or None if it has not been imported, and so has compiled nothing."""
    module = sys.modules.get("torch._dynamo")
    if module is not None and not hasattr(module, "callback_handler"):
        require(module, "callback_handler")
    return module


def has_cuda_graphs(device: torch.device) -> bool:
    """Whether compiled code replays CUDA graphs, which overwrite their last outputs and gradients."""
    if device.type != "cuda" or (trees := sys.modules.get("torch._inductor.cudagraph_trees")) is None:
        return False
    require(trees, "get_manager")
    return trees.get_manager(device.index, create_if_none_exists=False) is not None


@cache
def name_of_operator(operator: Any) -> str:
    """Such as "add" for every overload of `aten::add` and `aten::add_`. Other namespaces are kept."""
    name = operator._schema.name.removeprefix("aten::") if hasattr(operator, "_schema") else f"higher order::{operator}"
    return str(name if name.endswith("__") else name.removesuffix("_"))


@cache
def _defaults_of(operator: Any) -> dict[str, Any]:
    return (
        {each.name: each.default_value for each in operator._schema.arguments} if hasattr(operator, "_schema") else {}
    )


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an operator's arguments by name, in the order of its schema."""
    defaults = _defaults_of(operator)
    return {**defaults, **dict(zip(defaults or map(str, range(len(args))), args, strict=False)), **kwargs}


def fake_tensor_mode() -> Any:
    """A mode in which operators work out shapes and allocate nothing."""
    require(torch, "_subclasses.FakeTensorMode")
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def fake_tensor_errors_unlogged() -> patched:
    """torch logs the traceback of an operator that fails on fake tensors, even if the caller expects the error."""
    return patched(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)


def inside_backward(context: Callable[[], AbstractContextManager[object]]) -> patched:
    """Enter a context in each backward pass. A function mode is otherwise off there, also for what is recomputed."""
    require(torch.autograd, "_engine_run_backward")
    run = torch.autograd._engine_run_backward

    def run_inside(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run(*args, **kwargs)

    return patched(torch.autograd, "_engine_run_backward", run_inside)


def fake_store() -> Any:
    """Importing it registers the "fake" backend, with which one process plays one rank of many."""
    importlib.import_module("torch.distributed._tools.fake_collectives")  # or fake tensors have none in torch 2.9
    return importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()


def flash_attention(query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool) -> Tensor:
    """CUDA's kernel, for fake tensors on any device."""
    require(torch.ops.aten, "_scaled_dot_product_flash_attention")
    output: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    return output


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float, is_causal: bool
) -> Tensor:
    """CUDA's kernel, for fake tensors on any device."""
    require(torch.ops.aten, "_scaled_dot_product_efficient_attention")
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    output: Tensor = kernel(query, key, value, bias, torch.is_grad_enabled(), dropout_p, is_causal)[0]
    return output


def is_fake(tensor: Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


def is_fake_mode_on() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def gradient_hooks_of(tensor: Tensor) -> tuple[bool, bool]:
    """Whether the tensor has hooks on its gradient, and hooks that run once that has been accumulated."""
    return bool(tensor._backward_hooks), bool(tensor._post_accumulate_grad_hooks)


def custom_function_of(node: Any) -> type | None:
    """The `torch.autograd.Function` that made this node of a graph, if one did."""
    return getattr(node, "_forward_cls", None)


def written_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an operator may change in place."""
    for index, argument in enumerate(function._schema.arguments if hasattr(function, "_schema") else ()):
        # Batch normalization and collectives write to arguments without declaring it.
        is_undeclared = argument.name.startswith("running_") or (function.namespace == "c10d" and not index)
        if is_undeclared or (argument.alias_info is not None and argument.alias_info.is_write):
            yield args[index] if index < len(args) else kwargs.get(argument.name)


class OperatorMode(torch.utils._python_dispatch.TorchDispatchMode):
    """Passes each operator that this thread runs, in forward or backward, to `run(operator, args, kwargs)`."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any], *, sees_shards: bool = False) -> None:
        """With `sees_shards`, an operator on DTensors comes as those that it runs on this rank's shards."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._run, self._sees_shards = run, sees_shards and "torch.distributed.tensor" in sys.modules

    def is_innermost(self) -> bool:
        return torch.utils._python_dispatch._get_current_dispatch_mode() is self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._sees_shards:
            if any(kind.__module__.startswith("torch.distributed") for kind in types):
                return NotImplemented
            if is_fake_mode_on():  # DTensor is working out a shape
                return func(*args, **(kwargs or {}))
        return self._run(func, args, kwargs or {})


class EagerOperatorMode(OperatorMode):
    """The same, but compiled code stays compiled, and so is not seen."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True
