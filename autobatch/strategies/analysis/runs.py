"""Running a step on a few rows for the analysis, and leaving no trace of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autobatch.data.containers import tensors_inside
from autobatch.data.micro_batches import Batch
from autobatch.data.structure import (
    Path,
    children,
    is_array,
    leaves,
    map_leaves,
    map_with_paths,
    once_for_each_array,
    tensor_like,
    tensors_in,
)
from autobatch.memory.storages import clear_gradients, detached, is_ordinary_subclass
from autobatch.recovery.failure import Failure, clear_frames
from autobatch.recovery.oom import Cause, cause_of, may_be_oom
from autobatch.state.attributes import is_other_data
from autobatch.state.modes import save_modes
from autobatch.state.reachable import objects_near
from autobatch.state.requires_grad import SavedRequiresGrad
from autobatch.state.saved import SavedState
from autobatch.step.autograd import on_backward
from autobatch.step.base import Step, TrialRun, current_trial
from autobatch.strategies.analysis.arguments import SplitArguments
from autobatch.strategies.analysis.backward import has_custom_function, reentrant_checkpoints_inlined
from autobatch.strategies.analysis.changes import Changes, WatchedAttributes, watched_backward
from autobatch.strategies.analysis.records import Ref
from autobatch.strategies.analysis.safe_run import SafeRunner
from autobatch.strategies.analysis.trace import Trace, TraceStopped
from autobatch.strategies.errors import is_from_saved_tensor_hooks
from autobatch.torch_internals import version_of, without_subclasses

_SAMPLED_ELEMENTS = 64


@dataclass
class Run:
    """One traced run. If it did not finish, the trace is of what ran before."""

    trace: Trace
    inputs: dict[Path, list[tuple[Ref, Tensor]]] = field(default_factory=dict)
    is_finished: bool = False
    error: str | None = None
    is_out_of_memory: bool = False
    output: Any = None
    described_output: Any = None  # with refs in place of tensors
    loss: Tensor | None = None
    loss_ref: Ref | None = None
    has_custom_backward: bool = False
    changed_in_backward: list[str] = field(default_factory=list)  # names of state
    hidden_write: Path | None = None  # an entry of the batch that it changed through `.data` or NumPy
    assigned: Path | None = None  # an entry of a split further argument that it set or removed
    positions_outside_torch: bytes | None = None  # of Python's and NumPy's generators, if they have moved
    gradients: Tensor | None = None  # a row of a few elements for each parameter, and a last one for the inputs
    earlier_gradients: Tensor | None = None  # the same, before a second pass
    changes: Changes = field(default_factory=dict)

    def plain_outputs(self) -> dict[Path, Any]:
        """The whole numbers, flags and strings in the output."""
        return {path: value for path, value in leaves(self.output) if type(value) in (bool, int, str)}


class _SavedTensorNeeded(Exception):
    """The step differentiates inside its forward pass, as a gradient penalty does."""


class Runner:
    """Runs a step's forward pass, keeping no activations for backward unless they turn out to be needed."""

    def __init__(self, step: Step, state: SavedState) -> None:
        self._step, self._state, self.inventory = step, state, state.inventory
        self._keeps_activations = False
        self._requires_grad: SavedRequiresGrad | None = None  # as the first run left it, for all others to start from

    def run(
        self,
        batch: Batch,
        *,
        is_fake: bool = False,
        like: Trace | None = None,
        backward_scale: float | None = None,
        watch: Any = None,
        draws_first: bool = False,
        is_second_pass: bool = False,
    ) -> Run:
        """With `backward_scale`, also back-propagate that multiple of the loss. Module attributes stay as changed.

        All runs start from the same random state, except that `draws_first` moves torch's generators on. A run on
        fake tensors reads from them the numbers that `like` read. With `is_second_pass`, a whole pass comes first and
        leaves its gradients, as an earlier micro-batch does.
        """
        step, state = self._step, self._state
        run = Run(Trace(state.copy_on_write.backup, SafeRunner(is_fake=is_fake, like=like.runner if like else None)))
        before, positions = WatchedAttributes(state.inventory), state.inventory.generators.positions_outside_torch()
        try:
            if draws_first:
                state.inventory.generators.advance_torch()
            with self._setting(keeps_activations=self._keeps_activations or backward_scale is not None):
                if is_second_pass:
                    first = Run(Trace(state.copy_on_write.backup, SafeRunner()))
                    self._forward(first, private_copy(batch), 1.0, nullcontext)
                    run.earlier_gradients = first.gradients
                    del first
                own = private_copy(batch)
                # A subclass would try to give its class to each fake result.
                is_plain = is_fake and any(map(is_ordinary_subclass, tensors_in(own.inputs)))
                with _noting_hidden_writes(run, batch, own), without_subclasses() if is_plain else nullcontext():
                    self._forward(run, own, backward_scale, watch or nullcontext)
        except TraceStopped:
            pass
        except _SavedTensorNeeded:
            self._keeps_activations = True
            state.restore()
            return self.run(
                batch, is_fake=is_fake, like=like, backward_scale=backward_scale, watch=watch, draws_first=draws_first
            )
        except Exception as error:
            if cause_of(error) is Cause.DEVICE_LOST:
                raise
            run.error = f"{type(error).__name__}: {Failure.of(error).message.splitlines()[0][:200]}"
            run.is_out_of_memory = may_be_oom(error)
            clear_frames(error)
        finally:
            with torch.inference_mode(False):
                step.model.reset()
            clear_gradients(state.parameters())
            if (moved := state.inventory.generators.positions_outside_torch()) != positions:
                run.positions_outside_torch = moved
            state.restore_generators()
            self._requires_grad = self._requires_grad or SavedRequiresGrad(state.parameters())
            self._requires_grad.restore()
            torch.clear_autocast_cache()
        run.changes = before.changes(run.trace)
        return run

    def _forward(self, run: Run, batch: Batch, backward_scale: float | None, watch: Callable[[], Any]) -> None:
        trace = run.trace
        for path, leaf in leaves((batch.data, batch.args, batch.kwargs)):
            if path[0] == 0 or batch.holds_rows(path):
                tensors = enumerate(tensors_inside(leaf))
                run.inputs[path] = [(trace.add_input(tensor, (path, index)), tensor) for index, tensor in tensors]
        modules = [each for each in self._state.inventory.own_modules if not isinstance(each, torch.jit.ScriptModule)]
        is_traced_only = backward_scale is None
        inlined = reentrant_checkpoints_inlined(trace.note_reentrant_checkpoint) if is_traced_only else nullcontext()
        arguments = SplitArguments(batch)
        with on_backward(_stop), inlined, trace.recording(modules), watch():
            output = self._step.forward(batch)
            loss = self._step.loss_of(output)
        run.assigned = arguments.changed_entry(trace)
        for op in trace.ops:
            op.is_returned = type(op.result) is list and _holds(output, op.result)
        run.described_output = map_leaves(lambda leaf: _described(leaf, trace), output)
        trace.returned = [trace.ref_of(tensor) for tensor in tensors_in((loss, output))]
        run.output, run.is_finished = map_leaves(detached, output), True
        if loss is None:
            return
        run.loss, run.loss_ref = detached(loss), trace.ref_of(loss)
        run.has_custom_backward = bool(trace.hooked) or has_custom_function([loss])
        if backward_scale is not None:
            del output
            run.changed_in_backward = watched_backward(loss * backward_scale, self._state, trace)
            # The inputs' gradients differ in shape between a batch and its parts, but their magnitudes add up.
            given = (tensor for tensors in run.inputs.values() for _, tensor in tensors if tensor.is_leaf)
            magnitude = sum(float(each.grad.abs().sum()) for each in given if each.grad is not None)
            samples = [_sample(each) for each in self._state.parameters()]
            run.gradients = torch.stack([*samples, _no_sample() + magnitude]) / (backward_scale or 1)

    @contextmanager
    def _setting(self, *, keeps_activations: bool) -> Iterator[None]:
        def refuse(_: object) -> NoReturn:
            raise _SavedTensorNeeded

        with ExitStack() as stack:
            stack.callback(current_trial.reset, current_trial.set(TrialRun(is_analysis=True)))
            stack.callback(save_modes(self._step.model.device))
            stack.enter_context(self._step.grad_mode())
            stack.enter_context(register_optimizer_step_pre_hook(lambda *_: _stop() if current_trial.get() else None))
            if not keeps_activations:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse))
            try:
                yield
            except RuntimeError as error:
                if not keeps_activations and is_from_saved_tensor_hooks(str(error)):
                    raise _SavedTensorNeeded from None
                raise


def _stop(_: object = None) -> NoReturn:
    """A custom step is traced up to its first backward pass or update."""
    raise TraceStopped


def private_copy(batch: Batch) -> Batch:
    """The step may change its rows in place, and no gradient may reach what lies behind its inputs."""
    in_batch = set(map(id, tensors_in(batch.data)))

    @once_for_each_array
    def private(leaf: Any, _row: int | None) -> Any:  # copies of a row in a list must become tensors of their own
        if id(leaf) in in_batch:
            return tensor_like(leaf, leaf.detach().clone()).requires_grad_(leaf.requires_grad)
        has_graph = isinstance(leaf, Tensor) and leaf.grad_fn is not None
        return tensor_like(leaf, leaf.detach()).requires_grad_() if has_graph else leaf

    data, args, kwargs = map_with_paths(lambda path, leaf: private(leaf, batch.row_of_item(path)), batch.inputs)
    return replace(batch, data=data, args=args, kwargs=kwargs)


@contextmanager
def _noting_hidden_writes(run: Run, batch: Batch, own: Batch) -> Iterator[None]:
    """The guard reads the version counters of the batch's tensors, which such a write does not move."""
    before = [
        (path, original, tensor, tensor.data, version_of(tensor))
        for (path, original), (_, tensor) in zip(batch.tensors, own.tensors, strict=True)
        if type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_inference())
    ]
    yield
    for path, original, tensor, data, version in before:
        if version_of(tensor) == version and (
            is_other_data(tensor, data)
            or run.trace.tensors.writes_to(data)
            # Only memory that NumPy has seen needs comparing, and torch marks that as not resizable.
            or (
                data.is_cpu
                and not data.untyped_storage().resizable()
                and not ((data == original) | original.isnan()).all()
            )
        ):
            run.hidden_write = path


def _holds(node: Any, wanted: object) -> bool:
    return node is wanted or any(_holds(each, wanted) for each in (children(node) or {}).values())


def _described(leaf: Any, trace: Trace) -> Any:
    if isinstance(leaf, Tensor):
        return trace.ref_of(leaf)
    if "Cache" in type(leaf).__name__:
        return type(leaf)
    # An object that holds results of the rows equals no other run's, even where their values happen to agree.
    inside = [] if is_array(leaf) else objects_near([leaf], is_shallow=True)
    return object() if any(isinstance(each, Tensor) and trace.depends_on_batch(each) for each in inside) else leaf


def _no_sample() -> Tensor:
    return torch.zeros(_SAMPLED_ELEMENTS, dtype=torch.float64, device="cpu")


def _sample(parameter: Tensor) -> Tensor:
    sample = _no_sample()
    if (gradient := parameter.grad if parameter.is_leaf else None) is not None:
        gradient = gradient.to_local() if hasattr(gradient, "to_local") else detached(gradient)
        flat = (gradient.to_dense() if gradient.is_sparse else gradient).flatten()
        taken = flat[:: len(flat) // _SAMPLED_ELEMENTS + 1].cpu()
        sample[: len(taken)] = taken.real if taken.is_complex() else taken
    return sample
