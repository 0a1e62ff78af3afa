"""Recording the operators of one run of a step, with how tensors flow between them."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autobatch.data.structure import Path, leaves, tensors_in
from autobatch.memory.storages import dense_parts, is_ordinary_subclass, storages_of, tensors_among
from autobatch.patching import for_this_thread
from autobatch.state.attributes import is_other_data
from autobatch.state.backup import Backup
from autobatch.strategies.analysis import operators
from autobatch.strategies.analysis.backward import has_custom_function, may_add_hook
from autobatch.strategies.analysis.exposed import ExposedMemory
from autobatch.strategies.analysis.fingerprints import Fingerprint
from autobatch.strategies.analysis.own_hooks import StepsOwnHooks
from autobatch.strategies.analysis.records import ModuleCall, Op, Ref
from autobatch.strategies.analysis.safe_run import SafeRunner
from autobatch.strategies.analysis.seeds import is_random, random_state_for
from autobatch.strategies.analysis.sites import (
    Site,
    current_site,
    is_dtensors_own,
    is_in_compiled_code,
    is_wrappers_own,
)
from autobatch.strategies.analysis.slices import never_skipped
from autobatch.strategies.analysis.tensors import KnownTensors
from autobatch.torch_internals import (
    OperatorMode,
    is_fake,
    name_of_operator,
    named_arguments,
    without_torch_function,
    written_arguments,
)

_MOST_OPERATORS = 200_000
_MOST_INDICES, MOST_CONSTANTS = 2**22, 64
_INDEXING = ("index", "gather", "scatter", "nonzero", "masked_select", "masked_scatter", "_index_put")
_SHARES_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.apply_, Tensor.map_, Tensor.map2_)
_GIVES_NUMBERS = (Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.tolist, Tensor.numpy)


class TraceStopped(BaseException):
    """Ends a run that must not go further, or has become too long to record."""


class Trace:
    """The record of one run. Random operators give fixed values in it, so that runs can be compared."""

    def __init__(self, backup: Backup, runner: SafeRunner) -> None:
        self.ops: list[Op] = []
        self.calls: list[ModuleCall] = []
        self.contents: dict[int, Any] = {}  # of indices and small constants, by the id of their ref
        self.tensors = KnownTensors()
        self.returned: list[Ref] = []
        self.state_writes: list[int] = []  # positions of the operators that wrote to tensors from before the run
        self.hooked: dict[int, int] = {}  # where in `ops` a tensor got a gradient hook, by the id of its ref
        self.raised_on: dict[int, Site] = {}  # the inputs of operators that raised, by the id of their ref
        self.gradient_use: Site | None = None  # where the step got or set a parameter's `.grad`
        self.cudnn_seed_sites: set[Site] = set()  # where cuDNN draws a seed for its dropout, not a value for the batch
        self._backup, self.runner = backup, runner
        self._calls_at = Counter[tuple[Site, str]]()
        self._exposed = ExposedMemory()
        self._from_batch: set[int] = set()
        self._running: list[ModuleCall] = []

    def add_input(self, tensor: Tensor, source: object) -> Ref:
        self._from_batch.add((ref := self.tensors.define(tensor, is_new=True)).id)
        self.tensors.sources[ref.id] = source
        return ref

    def finished_writes(self) -> list[int]:
        """`state_writes`, without that of an operator which raised and so is not among `ops`."""
        return [position for position in self.state_writes if position < len(self.ops)]

    def depends_on_batch(self, tensor: Tensor) -> bool:
        return self.is_from_batch(self.ref_of(tensor))

    def is_from_batch(self, ref: Ref) -> bool:
        return ref.id in self._from_batch

    def ref_of(self, tensor: Tensor) -> Ref:
        """A write to the tensor's memory since, through another view or outside torch, is recorded as an operator."""
        if type(tensor).__module__.startswith("torch.distributed"):
            tensor = next(dense_parts(tensor), tensor)
        ref, writes = self.tensors.look_up(tensor)
        if changed := self._exposed.take_changed([tensor]):
            (ref,) = self._add(operators.WRITTEN_OUTSIDE, {"self": ref}, [tensor])
            self.tensors.add_write(changed[0], ref)
            return self.tensors.define(tensor, ref.id)
        return self._add("written through a view", {"self": ref, "views": writes}, [tensor])[0] if writes else ref

    def seeded(self, one: Trace, other: Trace) -> list[int]:
        """The positions of the random operators that draw the same in those two, which began in different states.

        They must be of one size, or the draws for a further row could make up for the difference.
        """
        states = {op.key: op.random_state for op in one.ops if op.random_state is not None}
        keys = {op.key for op in other.ops if op.key in states and op.random_state == states[op.key]}
        return [position for position, op in enumerate(self.ops) if op.key in keys]

    def refs_in(self, node: Any) -> dict[Path, Any]:
        return {path: self.ref_of(leaf) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves(node)}

    @contextmanager
    def recording(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        running, input_nodes = self._running, dict[int, list[Any]]()

        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            inputs = self._described((args, kwargs))
            running.append(ModuleCall(module, current_site(), len(self.ops), inputs, next(reversed(running), None)))
            self.calls.append(running[-1])
            own_hooks.enter(running)
            with without_torch_function():
                input_nodes[id(running[-1])] = [each.grad_fn for each in tensors_in((args, kwargs))]

        def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            while running and (call := running.pop()).module is not module:
                pass
            own_hooks.leave(call)
            call.outputs = self._described(output)
            call.has_changed_inputs = self._described((args, kwargs)) != call.inputs
            call.stop = len(self.ops)
            with without_torch_function():
                call.has_custom_backward |= has_custom_function(tensors_in(output), input_nodes.pop(id(call), ()))

        with ExitStack() as stack:
            for module in modules:  # innermost among the hooks, since it is `forward` alone that a strategy replaces
                stack.enter_context(module.register_forward_pre_hook(for_this_thread(enter), with_kwargs=True))
                stack.enter_context(
                    module.register_forward_hook(for_this_thread(leave), prepend=True, with_kwargs=True)
                )
            own_hooks = StepsOwnHooks()
            stack.enter_context(_MethodMode(self))
            stack.enter_context(OperatorMode(self._run, sees_shards=True))
            yield

    def _described(self, node: Any) -> dict[Path, Any]:
        """Of other objects only the class is kept, since they may hold activations."""
        plain = (Ref, int, float, str, torch.dtype, torch.device, list, type(None))
        with without_torch_function():  # each of a tensor's properties would go through `_MethodMode`
            refs = self.refs_in(node)
        return {path: leaf if isinstance(leaf, plain) else type(leaf) for path, leaf in refs.items()}

    def note_export(self, tensor: Tensor, result: Any) -> None:
        self._add("export", {"self": self.ref_of(tensor)}, [])
        self.ops[-1].result = result

    def note_shared_memory(self, tensor: Tensor) -> None:
        self.ref_of(tensor)  # an earlier write must be recorded before the checksum is taken again
        self._exposed.add([] if self.tensors.outlives_run(tensor) else storages_of([tensor]))

    def note_hook(self, tensor: Tensor) -> None:
        self.hooked[self.ref_of(tensor).id] = len(self.ops)
        for call in self._running:
            call.has_custom_backward = True

    def note_reentrant_checkpoint(self) -> None:
        for call in self._running:
            call.has_reentrant_checkpoint = True

    def allows_assignment(self, tensor: Tensor, data: Tensor) -> bool:
        """For `tensor.data = data`. If the tensor outlives the run, that is noted as a write, and not carried out."""
        if is_wrappers_own():
            return True
        if not self.tensors.outlives_run(tensor):
            self.tensors.assign_data(tensor, data)
            return True
        is_write = is_other_data(tensor, data)
        if is_write:
            self.state_writes.append(len(self.ops))
            self._add(".data =", {"data": self.ref_of(data)}, [])
        return not (is_write or is_fake(data))

    def note_gradient_use(self, tensor: Tensor) -> None:
        """A step that clears or reads `.grad` would find the earlier micro-batches' gradients there."""
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
        is_users = not is_wrappers_own() and "_apply" not in callers  # `Module.to` only passes them on
        if is_users and self.tensors.outlives_run(tensor):
            self.gradient_use = current_site()

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of_operator(operator)
        if name.startswith(("profiler::", "prim::")):
            return operator(*args, **kwargs)
        if len(self.ops) >= _MOST_OPERATORS:
            raise TraceStopped
        given = named_arguments(operator, args, kwargs)
        written = tensors_among(list(written_arguments(operator, args, kwargs)))
        if operators.is_batch_norm(name) and not given.get("training", name == "_batch_norm_with_update"):
            written = []
        outliving = list(filter(self.tensors.outlives_run, written))
        if outliving and not is_wrappers_own():
            self._backup.add(outliving)
            self.state_writes += [] if current_site().is_harmless else [len(self.ops)]
        if name == "lift_fresh":  # its input is the new tensor itself
            given = {}
        arguments = {key: self._refs(value) for key, value in given.items() if key != "out"}
        for key in (
            ("index", "indices", "mask", "self" if name == "nonzero" else "") if name.startswith(_INDEXING) else ()
        ):
            for tensor in tensors_among(given.get(key)):
                self._keep_contents(tensor, _MOST_INDICES)
        draws = is_random(operator, given)
        random_state = random_state_for(given) if draws else None
        try:
            result = self.runner.run(operator, args, kwargs)
        except RuntimeError:
            self.raised_on |= {self.ref_of(each).id: current_site() for each in tensors_among((args, kwargs))}
            raise
        self._exposed.take_changed(written)
        outputs = tensors_among(result)
        # Tensor-parallel ranks hold the same rows, so adding up their parts leaves each row on its own.
        if name in operators.WAITS or (name == "_c10d_functional::all_reduce" and is_dtensors_own()):
            self.tensors.define(next(dense_parts(outputs[0]), outputs[0]), arguments[next(iter(given))].id)
            return result
        if name in operators.COPIES and _keeps_values(args[0].dtype, outputs[0].dtype):
            self.tensors.define(outputs[0], arguments["self"].id, is_new=name not in ("detach", "alias"))
            return result
        outputs += [each for each in written if not any(each is output for output in outputs)]
        refs = self._add("view" if name in operators.RESHAPES and "squeeze" not in name else name, arguments, outputs)
        op = self.ops[-1]
        op.is_pointwise = torch.Tag.pointwise in getattr(operator, "tags", ()) or name in operators.COPIES
        op.is_dtensors_own = name.startswith("_c10d_functional") and is_dtensors_own()
        op.is_grad_enabled, op.is_random, op.random_state = torch.is_grad_enabled(), draws, random_state
        if name == "_cudnn_init_dropout_state":
            self.cudnn_seed_sites.add(op.key[0])
        op.result = result if isinstance(result, int | float | complex) else None
        inputs = set(storages_of(tensors_among(list(given.values()))))
        for tensor, ref in zip(outputs, refs, strict=True):
            for storage in storages_of([tensor]):
                if storage not in inputs:
                    self.tensors.add_storage(storage)
                elif any(tensor is each for each in written):
                    self.tensors.add_write(storage, ref)
            self.tensors.define(tensor, ref.id)
        if name == "lift_fresh":
            self._keep_contents(outputs[0], MOST_CONSTANTS)
            op.fingerprint = Fingerprint.of(outputs[0]) if type(outputs[0]) is Tensor else None
            self._exposed.add(each for each in storages_of(outputs) if not each.resizable())  # as by `from_numpy`
        return result

    def _add(self, name: str, arguments: dict[str, Any], outputs: list[Tensor]) -> list[Ref]:
        site = current_site()
        self._calls_at[site, name] += 1
        refs = [self.tensors.define(tensor) for tensor in outputs]
        self.ops.append(op := Op(name, (site, name, self._calls_at[site, name]), arguments, refs))
        op.is_compiled, op.is_wrappers_own = is_in_compiled_code(), is_wrappers_own()
        if any(ref.id in self._from_batch for _, ref in op.inputs()) and name not in operators.FACTORIES:
            self._from_batch.update(ref.id for ref in refs)
        return refs

    def _refs(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._refs(each) for each in value]
        return self.ref_of(value) if isinstance(value, Tensor) else value

    def _keep_contents(self, tensor: Tensor, most_elements: int) -> None:
        if tensor.numel() <= most_elements and type(tensor) is Tensor:
            with torch.no_grad():
                self.contents[self.ref_of(tensor).id] = tensor.to("cpu", copy=True)


def _keeps_values(dtype: torch.dtype, new_dtype: torch.dtype) -> bool:
    """Whether a cast at most rounds. One to an integer or to a truth value makes a sum something else."""
    return new_dtype.is_floating_point >= dtype.is_floating_point and (new_dtype != torch.bool or dtype == torch.bool)


class _MethodMode(TorchFunctionMode):
    """Notes the methods of a tensor that the dispatcher does not show."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and not self._trace.allows_assignment(*args):  # type: ignore[attr-defined]
            return None
        if getattr(func, "__self__", None) is Tensor.grad:
            self._trace.note_gradient_use(args[0])
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = args[0], never_skipped(args[1]), *args[2:]
        if func in _SHARES_MEMORY:
            self._trace.note_shared_memory(args[0])
        ops, start = self._trace.ops, len(self._trace.ops)
        result = func(*args, **(kwargs or {}))
        if len(ops) > start:
            # A subclass wraps each result anew. Later, another view of the same elements could be taken for it.
            for tensor in filter(is_ordinary_subclass, tensors_among(result)):
                self._trace.tensors.look_up(tensor)
            plain = (each for each in (*args, *(kwargs or {}).values()) if isinstance(each, int | float | str))
            ops[start].function = [getattr(func, "__name__", None), *plain]
        if func is Tensor.__format__:
            for op in ops[start:]:
                op.is_for_show = True
        elif func is nn.functional.one_hot and (kwargs or {}).get("num_classes", (*args[1:], -1)[0]) != -1:
            # Given the number of classes, it reads values only to check their range.
            ops[start:] = [op for op in ops[start:] if op.name != "_local_scalar_dense"]
        elif func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
            self._trace.note_export(args[0], result.item() if getattr(result, "ndim", None) == 0 else result)
        elif may_add_hook(func, args, result, sys._getframe(1)) and not is_wrappers_own():
            self._trace.note_hook(args[0])
        if len(ops) > start and func in _GIVES_NUMBERS:
            ops[-1].number = result
        return result
