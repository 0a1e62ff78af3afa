"""The list of what a step can change."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autobatch.distributed.model import WrappedModel, is_fsdp, is_wrapper_module
from autobatch.memory.storages import is_leaf, is_ordinary
from autobatch.state.called import functions_called_by
from autobatch.state.optimizers import parameters_of
from autobatch.state.reachable import is_users, objects_near, variables_of, vars_of
from autobatch.state.rng import RandomGenerators, is_generator
from autobatch.state.wrapper_attributes import attributes_of
from autobatch.torch_internals import BatchNorm, own_buffers_of, own_parameters_of, submodules_of

_TORCHS_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
_LISTED = (nn.Module, Optimizer, torch.amp.GradScaler)


class Inventory:
    """The model and the other stateful objects near `roots`, laid out so that they can be saved quickly and often."""

    def __init__(self, model: WrappedModel, roots: Iterable[object]) -> None:
        self.functions = functions_called_by(model.module, roots := list(roots))
        things = objects_near([model.module, *roots, *self.functions])
        self.model = model
        self.listed = listed_among(things)
        self.modules = [thing for thing in things if isinstance(thing, nn.Module)]
        self.optimizers = [thing for thing in things if isinstance(thing, Optimizer)]
        self.schedulers = [thing for thing in things if isinstance(thing, LRScheduler)]
        self.accelerators = [thing for thing in things if _counts_accumulation(type(thing))]  # type: ignore[arg-type]
        self.scalers = [thing for thing in things if isinstance(thing, torch.amp.GradScaler)]
        self.has_fsdp = any(map(is_fsdp, self.modules))
        self.optimized_ids = frozenset(map(id, parameters_of(self.optimizers)))
        self.parameter_tables = list(filter(None, map(own_parameters_of, self.modules)))
        known = {id(parameter) for table in self.parameter_tables for parameter in table.values()}
        loose = (thing for thing in things if isinstance(thing, Tensor) and id(thing) not in known)
        self._leaves = [tensor for tensor in loose if tensor.requires_grad and is_leaf(tensor)]
        # Hooks keep counts and per-sample gradients in attributes of a weight, as Opacus does.
        self.tables_on_weights = [vars(each) for each in self.parameters() if not is_lazy(each)]
        self.tables_with_state = [] if self.has_fsdp else tables_with_state_on(self.parameters())
        # These describe a weight's `.data`, as the scales of a quantized one do, and must go back whenever that does.
        on_weights = (each for table in self.tables_with_state for each in table.values() if is_users(type(each)))
        self.tables_on_weights += [vars_of(x) for x in on_weights if not (callable(x) or isinstance(x, Tensor))]
        self.buffer_tables = list(map(own_buffers_of, self.modules))
        self.own_modules = [module for module in self.modules if not is_wrapper_module(module)]
        self.attribute_tables = list(map(attributes_of, self.modules))
        self.submodule_tables = list(filter(None, map(submodules_of, self.modules)))
        self.lazy_modules = [module for module in self.modules if isinstance(module, nn.modules.lazy.LazyModuleMixin)]
        self.slots = [(vars(module), name) for module in self.modules for name in own_attributes_of(module)]
        # These are too many to save while they are empty, but a module may get its first submodule or weight later.
        self._empty_tables = [x for of in (submodules_of, own_parameters_of) for x in map(of, self.modules) if not x]
        self._naming_modules = [each for each in self.functions if listed_among(variables_of(each).values())]
        self._structure = self._structure_now()
        self.generators = RandomGenerators({model.device, *(each.device for each in self.parameters())}, things)

    def is_outdated(self) -> bool:
        """Whether modules have gained submodules or attributes or been replaced, or optimizers have other weights."""
        return self._structure != self._structure_now() or any(self._empty_tables)

    def _structure_now(self) -> object:
        submodules = [list(table.values()) for table in self.submodule_tables]
        kinds, optimized = list(map(type, self.lazy_modules)), list(map(id, parameters_of(self.optimizers)))
        named = [id(x) for each in self._naming_modules for x in listed_among(variables_of(each).values())]
        return submodules, sum(map(len, self.attribute_tables)), kinds, optimized, named

    def parameters(self) -> list[Tensor]:
        """The modules' parameters and other trainable tensors. One may be there twice."""
        own = chain.from_iterable([table.values() for table in self.parameter_tables])
        return [each for each in own if each is not None] + self._leaves

    def schedules(self) -> list[dict[str, Any]]:
        """The dictionaries that a change of learning rate writes to, or entering `accelerator.accumulate`."""
        groups = (group for each in self.optimizers for group in each.param_groups)
        return [*map(vars, self.schedulers + self.accelerators), *groups]

    def outermost_modules(self) -> list[nn.Module]:
        inner = {child for module in self.modules for child in module.children()}
        return [module for module in self.modules if module not in inner]

    def name_of(self, tensor: Tensor) -> str:
        for module in self.modules:
            for name, value in (*module.named_parameters(), *module.named_buffers(), *vars(module).items()):
                if value is tensor:
                    return f"{type(module).__name__}.{name}"
        return f"a tensor of shape {tuple(tensor.shape)}"

    def uses_batch_statistics(self) -> bool:
        norms: list[Any] = [module for module in self.modules if isinstance(module, BatchNorm)]
        return any(norm.training or norm.running_mean is None for norm in norms)


def listed_among(things: Iterable[object]) -> list[object]:
    return [thing for thing in things if is_listed(type(thing))]  # type: ignore[arg-type]


def tables_with_state_on(weights: Iterable[Any]) -> list[dict[str, Any]]:
    """The weights' attributes, such as Megatron's `main_grad`. Those of a wrapper subclass are the weight itself."""
    return [vars(each) for each in weights if is_ordinary(type(each))]  # type: ignore[arg-type]


def own_attributes_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that hold a tensor or a container, or may come to."""
    skipped = _TORCHS_OWN_ATTRIBUTES.union(getattr(module, "__constants__", ()))
    return {name: value for name, value in attributes_of(module).items() if name not in skipped}


@lru_cache(maxsize=1024)
def is_metric(kind: type) -> bool:
    """Whether a module's class is from torchmetrics, whose totals add micro-batches up by themselves."""
    return any(base.__module__.startswith("torchmetrics.") for base in kind.__mro__)


@lru_cache(maxsize=1024)
def _counts_accumulation(kind: type) -> bool:
    """Whether it is one of Accelerate's classes that count the batches up to the next update."""
    names = ("accelerate.accelerator.Accelerator", "accelerate.state.GradientState")
    return any(f"{base.__module__}.{base.__name__}" in names for base in kind.__mro__)


@lru_cache(maxsize=1024)
def is_listed(kind: type) -> bool:
    """Whether an inventory made without an object of this class would miss something."""
    return issubclass(kind, _LISTED) or is_generator(kind)
