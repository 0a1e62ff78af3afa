"""Running a forward pass so that backward repeats it, from the same state and with no second effect."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autobatch.data.structure import leaves, map_leaves
from autobatch.state.modules import ModuleState
from autobatch.state.named import named_by
from autobatch.state.reachable import objects_near, slots_of
from autobatch.state.rng import RandomGenerators, is_generator, reseed_cudnn
from autobatch.strategies.errors import CannotRecompute, ChangesInput
from autobatch.strategies.samples import OutputSamples
from autobatch.strategies.saved_versions import SavedVersions
from autobatch.torch_internals import (
    are_subclasses_on,
    base_of,
    is_graph_retained,
    is_inside_transform,
    version_of,
    with_subclasses,
)


class _Slot:
    """Stands for a tensor among a call's arguments."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(eq=False)
class _Kept:
    """What a call's recomputation needs beside its tensors."""

    template: Any  # the arguments, with a `_Slot` for each tensor
    state: ModuleState
    generators: RandomGenerators
    samples: OutputSamples | None = None


class Checkpoints:
    """What one attempt's forward passes have kept for recomputation. It is freed if an error ends the `with` block.

    An argument such as a cache of keys and values holds the graph that holds it. The garbage collector cannot see that
    cycle, and backward breaks it only for the calls that it reaches.
    """

    def __init__(self) -> None:
        self.kept, self.has_recomputed = WeakSet[_Kept](), False

    def __enter__(self) -> Checkpoints:
        self._token = _current.set(self)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        _current.reset(vars(self).pop("_token"))
        if error_type is not None:
            self.free()

    def free(self) -> None:
        for kept in list(self.kept):
            vars(kept).clear()


_current: ContextVar[Checkpoints | None] = ContextVar("checkpoints", default=None)


def still_needed(earlier: list[Checkpoints]) -> list[Checkpoints]:
    """Free what a backward pass has left behind. Until one has run, a step may be adding up losses over its calls."""
    if not any(each.has_recomputed for each in earlier):
        return [each for each in earlier if each.kept]
    for each in earlier:
        each.free()
    return []


@dataclass(frozen=True)
class Recompute:
    """Calls a function that runs some modules, keeping only its inputs for backward."""

    changing: Collection[int] = ()  # the ids of the large tensors that a forward pass may change
    is_checked: bool = False  # whether to put back what the modules name, and refuse a recomputation that differs
    is_sharded: bool = False  # FSDP rewrites gathered weights, and its views of them, before backward
    in_place_blocks: set[nn.Module] = field(default_factory=set)  # seen to change their input, and so run as they are

    def __call__(self, function: Callable[..., Any], modules: Sequence[nn.Module], args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or (self.is_checked and modules[0] in self.in_place_blocks):
            return function(*args, **kwargs)
        if torch.compiler.is_compiling():  # the compiler traces the function once, so no effect can happen twice
            return checkpoint(lambda *given: function(*given, **kwargs), *args, use_reentrant=False)
        if is_inside_transform():  # backward would come too late to run it again
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        passes = count()
        template = map_leaves(lambda leaf: _take_out(leaf, tensors), (args, kwargs))
        opaque = [leaf for _, leaf in leaves(template) if _has_attributes(leaf) and not isinstance(leaf, nn.Module)]
        others = (
            [each for each in objects_near(opaque) if not (callable(each) or isinstance(each, Tensor))]
            if opaque
            else []
        )
        held = [value for module in modules for value in vars(module).values() if is_generator(type(value))]
        named = named_by(modules) if self.is_checked else []
        outer = [each for each in named if isinstance(each, nn.Module)]
        others += [each for each in named if not isinstance(each, nn.Module)]
        state = ModuleState(
            [*modules, *outer], self.changing, others, with_weights=self.is_checked and not self.is_sharded
        )
        parameters = [each for module in modules for each in module.parameters(recurse=False)]
        given_on, owned_on = _devices_of(tensors), _devices_of(parameters)
        kept = _Kept(template, state, RandomGenerators(owned_on - given_on, [*held, *others]))
        checkpoints = _current.get() or Checkpoints()
        checkpoints.kept.add(kept)
        restore_generators = kept.generators.save()
        weights = [
            (each, version_of(each))
            for each in parameters
            if each.requires_grad and self.is_checked and not self.is_sharded
        ]
        inputs = [(tensor, version_of(tensor)) for tensor in tensors if not tensor.is_inference()]
        first_call = [(args, kwargs)]  # with the caller's own containers, which the function may add to
        errors: list[BaseException] = []
        versions = SavedVersions(type(modules[0]).__name__)
        # The backward pass of a loss that is a tensor subclass runs with all subclasses taken for plain tensors.
        subclasses = with_subclasses if are_subclasses_on() else nullcontext

        def run(*given: Tensor) -> Any:
            if not next(passes):
                own_args, own_kwargs = first_call.pop()
                reseed_cudnn(given_on | owned_on)
                try:
                    with versions.forward_pass():
                        return function(*own_args, **own_kwargs)
                except BaseException as error:  # older torches would keep their hooks on for as long as the error lives
                    return errors.append(error)
            if any(version_of(weight) != version for weight, version in weights):
                raise CannotRecompute("weights are changed between the forward and the backward pass")
            if not vars(kept):
                raise CannotRecompute("a graph outlives both a backward pass and the step's call. Detach what you keep")
            # With a retained graph, a later backward pass would also go through what the recomputation adds to a total.
            changed = kept.state.unrestorable(with_graphs=is_graph_retained()) if self.is_checked else []
            if any(base_of(each) is None or not self.is_sharded for each in changed):
                raise CannotRecompute(f"a tensor that {type(modules[0]).__name__} uses is changed in place")
            checkpoints.has_recomputed = True
            kept.state.detach_replaced()  # a forward hook may have replaced more
            with _as_before(kept.state, kept.generators, restore_generators), versions.recomputation():
                own_args, own_kwargs = map_leaves(
                    lambda leaf: given[leaf.index] if isinstance(leaf, _Slot) else leaf, kept.template
                )
                with subclasses():
                    again = function(*own_args, **own_kwargs)
                if kept.samples is not None and kept.samples.differ_from(again):
                    raise CannotRecompute(
                        f"{type(modules[0]).__name__} gives another output when it is run again, so it reads something "
                        "that has changed since. Keep that in an attribute of the module, or pass it as an argument"
                    )
                return again

        # torch would stop at the last tensor that backward needs, before there is an output to compare.
        output = checkpoint(run, *tensors, use_reentrant=False, early_stop=not self.is_checked)
        if errors:
            raise errors.pop()
        if self.is_checked:
            kept.samples = OutputSamples(output, (each.dtype for each in modules[0].parameters()))
        if any(version_of(tensor) != version for tensor, version in inputs):
            self.in_place_blocks.add(modules[0])
            raise ChangesInput(f"{type(modules[0]).__name__} changes its input in place")
        kept.state.detach_replaced()
        tensors.clear()
        inputs.clear()
        return output


def _has_attributes(thing: object) -> bool:
    return hasattr(thing, "__dict__") or bool(slots_of(thing))


def _devices_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {each.device for each in tensors if not each.is_meta}


def _take_out(leaf: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    tensors.append(leaf)
    return _Slot(len(tensors) - 1)


@contextmanager
def _as_before(
    state: ModuleState, generators: RandomGenerators, restore_generators: Callable[[], object]
) -> Iterator[None]:
    """torch sees to the generators of the arguments' devices, but not to Python's, NumPy's or a module's."""
    return_to_present = generators.save()
    try:
        restore_generators()
        with state.revisited():
            yield
    finally:
        return_to_present()
