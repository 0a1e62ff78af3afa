"""A model together with the parallel wrappers anywhere inside it."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autobatch.distributed.ddp import Ddp
from autobatch.distributed.tensor_parallel import TensorParallel
from autobatch.distributed.wrapper import Slot, Wrapper
from autobatch.errors import InvalidArgumentError, UnsupportedError
from autobatch.memory.backends import memory_of
from autobatch.memory.device import DeviceMemory
from autobatch.memory.storages import clear_gradients, live_instances
from autobatch.torch_internals import submodules_of


class WrappedModel:
    """The user's model, with the DDP and FSDP wrappers that it holds."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise InvalidArgumentError(
                f"model must be a torch.nn.Module, not {type(module).__name__}. For several, pass nn.ModuleList([...])."
            )
        self.module = module
        self.wrappers = wrappers_of(module)

    def parameters(self) -> list[Tensor]:
        return list(self.module.parameters())

    @cached_property
    def memory(self) -> DeviceMemory:
        return memory_of(self.device)

    @cached_property
    def device(self) -> torch.device:
        """Where the model computes: the accelerator that holds most of it, else the CPU."""
        for wrapper in self.wrappers:
            if (device := wrapper.compute_device()) is not None:
                return device
        elements: dict[torch.device, int] = {}
        offloaded = dict(_devices_of_offloaded(self.module))
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if (device := offloaded.get(id(tensor), tensor.device)).type == "meta":
                raise InvalidArgumentError(
                    f"The model's {name} is on the meta device, where it takes no memory and cannot run. "
                    "Load its weights, or call model.to_empty(device=...), first."
                )
            numel = 0 if nn.parameter.is_lazy(tensor) else tensor.numel()
            elements[device] = elements.get(device, 0) + numel
        return max(elements, key=lambda device: (device.type != "cpu", elements[device]), default=torch.device("cpu"))

    def initialize(self) -> None:
        for wrapper in self.wrappers:
            wrapper.initialize()

    def reset(self) -> None:
        """Reshard, and drop every gradient."""
        clear_gradients(self.module.parameters())  # first, to make room for DDP's new buckets
        for wrapper in self.wrappers:
            wrapper.reset()
        clear_gradients(self.module.parameters())  # resharding has put other parameters in the modules

    @property
    def is_sharded(self) -> bool:
        return any(any(wrapper.unit_bytes()) for wrapper in self.wrappers)

    def lone_unit_bytes(self) -> int:
        """The size of an FSDP unit that holds nearly the whole model, if there is one."""
        units = [nbytes for wrapper in self.wrappers for nbytes in wrapper.unit_bytes()]
        return max(units) if units and max(units) > 0.9 * sum(units) else 0

    def process_groups(self) -> list[Any]:
        return list({id(group): group for wrapper in self.wrappers for group in wrapper.process_groups()}.values())

    @property
    def ranks_sharing_a_batch(self) -> int:
        return max((each.size for each in self.wrappers if isinstance(each, TensorParallel)), default=1)

    def data_parallel_size(self) -> int:
        """How many different batches the ranks take at each step."""
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return (torch.distributed.get_world_size() if is_distributed else 1) // self.ranks_sharing_a_batch

    def data_parallel_rank(self) -> int:
        """Which of those batches this rank takes."""
        if (count := self.data_parallel_size()) == 1 or self.ranks_sharing_a_batch == 1:
            return torch.distributed.get_rank() if count > 1 else 0
        wrappers = [each for each in self.wrappers if not isinstance(each, TensorParallel)]
        rank, covered = 0, 1
        for group in dict.fromkeys(group for each in wrappers for group in each.process_groups()):
            if covered < count:
                rank, covered = rank + covered * group.rank(), covered * group.size()
        return rank

    def check_parallelism(self) -> None:
        """Refuse a model that leaves some ranks out, since all ranks must attempt every batch together."""
        spanned = max((wrapper.ranks_spanned() for wrapper in self.wrappers), default=1) * self.ranks_sharing_a_batch
        if self.wrappers and spanned < (world_size := torch.distributed.get_world_size()):
            raise UnsupportedError(
                f"The model is data or tensor parallel over {spanned} of {world_size} ranks. autobatch does not "
                "support pipeline parallelism, or separate jobs in one process group."
            )

    def gradient_slots(self) -> list[Slot]:
        return [slot for wrapper in self.wrappers for slot in wrapper.gradient_slots()]

    def defers_all_syncs(self) -> bool:
        """Whether the gradients stay this rank's own inside `deferred_sync`."""
        return all(isinstance(wrapper, Ddp) and not wrapper.root.static_graph for wrapper in self.wrappers)

    def has_own_hook_on_each_micro_batch(self) -> bool:
        """Torch's communication hooks at most compress the gradient. The user's may do anything, such as clip it."""
        hooks = (hook for wrapper in self.wrappers for hook in wrapper.hooks_on_each_micro_batch())
        return any(not str(getattr(hook, "__module__", None)).startswith("torch.") for hook in hooks)

    @contextmanager
    def deferred_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.deferred_sync())
            yield


def _devices_of_offloaded(root: nn.Module) -> Iterator[tuple[int, torch.device]]:
    """For the id of each tensor that Accelerate keeps on the meta device between calls: where a call loads it to."""
    for module in root.modules():
        hook = vars(module).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False):
                device = torch.empty(0, device=each.execution_device).device  # which may be a bare number or "cuda"
                yield from ((id(tensor), device) for tensor in (*module.parameters(), *module.buffers()))


def wrappers_of(module: nn.Module) -> list[Wrapper]:
    wrappers = list(_wrappers_in(module, frozenset(), set()))
    split = TensorParallel.find(module, wrappers) if "torch.distributed.tensor" in sys.modules else None
    return [*wrappers, split] if split else wrappers


def live_wrapped_modules() -> list[nn.Module]:
    """Every DDP or FSDP module of this process."""
    kinds, fsdp = [nn.parallel.DistributedDataParallel], sys.modules.get("torch.distributed.fsdp")
    kinds += [fsdp.FullyShardedDataParallel, fsdp.FSDPModule] if fsdp else []
    return live_instances(*kinds)


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's own module, from under DDP, FSDP1, DataParallel and `torch.compile`."""
    while True:
        if "_orig_mod" in submodules_of(module):
            module = module.get_submodule("_orig_mod")
        elif is_wrapper_module(module) or isinstance(module, nn.DataParallel):
            module = module.get_submodule("module")
        else:
            return module


def is_wrapper_module(module: nn.Module) -> bool:
    """Whether the module's attributes are a wrapper's own bookkeeping."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, nn.parallel.DistributedDataParallel) or (
        fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)
    )


def is_fsdp(module: nn.Module) -> bool:
    return _wrapper_type(module) not in (None, Ddp)


def holds_sharded_units(module: nn.Module) -> bool:
    """Whether a call of the module's `forward` runs FSDP units, and so issues collectives."""
    return any(_wrapper_type(each) is not None for each in module.modules() if each is not module)


def flattened_weights_in(modules: Iterable[nn.Module]) -> dict[nn.Module, set[str]]:
    """The names of each module's weights that the FSDP1 units among `modules` replace as they gather and reshard."""
    names = defaultdict(set)
    for unit in modules:
        if is_wrapper_module(unit) and is_fsdp(unit):
            from autobatch.distributed.fsdp1 import weights_flattened_by

            for module, name in weights_flattened_by(unit):
                names[module].add(name)
    return dict(names)


def _wrapper_type(module: nn.Module) -> type[Wrapper] | None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return Ddp
    # Importing FSDP takes a second, and a model that uses it has done so already.
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return None
    if isinstance(module, fsdp.FullyShardedDataParallel):
        from autobatch.distributed.fsdp1 import Fsdp1

        return Fsdp1
    if isinstance(module, fsdp.FSDPModule):
        from autobatch.distributed.fsdp2 import Fsdp2

        return Fsdp2
    return None


def _wrappers_in(module: nn.Module, enclosing: frozenset[type[Wrapper]], seen: set[int]) -> Iterator[Wrapper]:
    if id(module) in seen:
        return
    seen.add(id(module))
    if type(module).__bases__[0].__module__ == "torch.distributed._composable.replicate":
        raise UnsupportedError("autobatch cannot reset a model from replicate(). Use DistributedDataParallel.")
    kind = _wrapper_type(module)
    if kind is not None and (kind is Ddp or kind not in enclosing):
        yield kind(module)
        enclosing |= {kind}
    for child in module.children():
        yield from _wrappers_in(child, enclosing, seen)
