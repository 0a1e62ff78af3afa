"""`estimate`: the search's forecast and report, from a trace on fake tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autobatch.data.micro_batches import Batch
from autobatch.data.sources import ScanOptions, source_of
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError
from autobatch.memory.forecast import Curve, Forecast
from autobatch.memory.simulation import would_fit
from autobatch.memory.storages import clear_gradients, local_bytes
from autobatch.recovery.signals import signals_held
from autobatch.report import Breakdown, Report
from autobatch.report.advice import Evidence, advise
from autobatch.search.cuda_kernels import as_on_cuda
from autobatch.search.reporting import MODULES_NAMED, highest_curves, nothing_fits
from autobatch.search.shapes import CudaTracer, ShapeTracer, with_fake_weights
from autobatch.settings import Count, SearchSettings, Settings
from autobatch.state.inventory import Inventory
from autobatch.state.optimizers import as_optimizers, state_of
from autobatch.state.reachable import objects_near
from autobatch.state.saved import SavedState
from autobatch.step.base import TrialRun, current_trial
from autobatch.step.inferred import LossFunction
from autobatch.step.undecorated import UndecoratedStep
from autobatch.strategies.checkpoint import blocks_of
from autobatch.torch_internals import fake_store, fake_tensor_mode
from autobatch.units import format_bytes

# What a card gives to other things than tensors: the CUDA context with cuBLAS, and NCCL's buffers.
CONTEXT_BYTES, NCCL_BYTES = 600 * 2**20, 400 * 2**20
# Shares of the tensors' peak to allow for fragmentation. The first is taken at which the simulated allocator agrees.
_FRAGMENTATION = [percent / 100 for percent in range(3, 52, 2)]
_UNSIMULATED_FRAGMENTATION = 0.1
_SIZES = (2, 3, 5)


class _Ranks(Settings):
    """The keywords that only `estimate` has."""

    world_size: Count
    sharded: bool


def estimate(
    build: Callable[[], nn.Module],
    batch: Any,
    *,
    memory_limit: float | str,
    step: Callable[[nn.Module, Any], Any] | None = None,
    loss_fn: LossFunction | None = None,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] = torch.optim.AdamW,
    world_size: int = 1,
    sharded: bool = False,
    mode: Literal["train", "eval"] = "train",
    headroom: float = 0.05,
    min_batch_size: int = 1,
    max_batch_size: int | None = None,
    multiple_of: int = 1,
    accumulation_steps: int = 1,
) -> Report:
    """Estimate the largest batch size for a CUDA GPU, with no GPU and no weights. Nothing is computed or allocated.

    Args:
        build: Makes the model, with whatever LoRA or checkpointing it is to have.
        batch: A small example, whose rows are as long as the longest will be.
        memory_limit: The card's memory, such as `"80GiB"`.
        step: `step(model, batch)` returns the loss. With neither this nor `loss_fn`, the call is inferred.
        optimizer: Makes the optimizer from the parameters.
        world_size: The number of GPUs. The answer is for each of them.
        sharded: They use FSDP, with a unit for each repeated block, and not DDP.

    The other keywords are those of `tune`.

    Raises:
        NothingFitsError: The smallest size would not fit.
        UnsupportedError: The step needs values that depend on the weights. The text names the line.
    """
    settings, ranks = SearchSettings.among(locals()), _Ranks.among(locals())
    if settings.memory_limit is None or settings.memory_limit.is_share:
        raise InvalidArgumentError(f'memory_limit={memory_limit!r} must be the card\'s size, such as "80GiB".')
    for name, maker in (("build", build), ("optimizer", optimizer)):
        if not callable(maker) or isinstance(maker, nn.Module):
            raise InvalidArgumentError(f"{name} must be a function that makes one, not a {type(maker).__name__}.")
    source, tracer = source_of([batch], ScanOptions(0)), CudaTracer(fake_mode := fake_tensor_mode())
    with ExitStack() as stack:
        stack.enter_context(signals_held())
        existing = stack.enter_context(_left_as_it_was([build, step, loss_fn]))
        stack.callback(current_trial.reset, current_trial.set(TrialRun()))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(as_on_cuda())
        model = tracer.build(build)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise InvalidArgumentError("build made the model on the meta device. Leave that out: nothing is allocated.")
        stack.enter_context(with_fake_weights(model.modules(), fake_mode, has_fake_buffers=False))
        if sharded and world_size > 1:
            if not existing.isdisjoint(model.modules()):  # sharding cannot be undone
                model = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
            stack.enter_context(_sharded(model, world_size, fake_mode, tracer))
        function = None if step is None else partial(step, model)
        whole = UndecoratedStep(
            WrappedModel(model), function, loss_fn=loss_fn, optimizers=[], is_training=mode == "train"
        )
        whole.batches_per_update = min(accumulation_steps, 2)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad and whole.is_training]

        def run(batch_size: int) -> None:
            whole.optimizers = as_optimizers(optimizer(trained)) if trained else []
            with tracer.as_one_operator("loading"):
                drawn = Batch(source.draw(batch_size))
            whole.begin_trial()
            with torch.set_grad_enabled(whole.is_training):
                whole.run_trial(drawn)
            if any(parameter.grad is not None for parameter in trained):  # the step ran its own backward pass
                for each in whole.optimizers:
                    each.step()
            clear_gradients(trained)

        # Other modules that the step names, such as a teacher, are on the card too.
        modules = [each for each in objects_near([model, step, loss_fn]) if isinstance(each, nn.Module)]
        tracer.hold(_tensors_of(modules))
        held_bytes = tracer.held_bytes
        sizes = [size * multiple_of for size in _SIZES]
        forecast = tracer.forecast(model, run, sizes, whole.end_trial)
        forecast = forecast or tracer.forecast_from_peaks(
            model, run, sizes[0], whole.end_trial, settings.limit_bytes(None) or 0
        )
        if forecast is None:
            raise InvalidArgumentError(
                "The step runs other operators at each batch size, and too many to trace it at a large one. Measure it "
                "with autobatch.tune."
            )
        parts = Breakdown(
            parameters_bytes=local_bytes(model.parameters()),
            gradients_bytes=local_bytes(trained),
            optimizer_bytes=local_bytes(state_of(whole.optimizers)),
            gathered_bytes=sum(wrapper.gathered_bytes() for wrapper in whole.model.wrappers),
        )
        report = _report(forecast, held_bytes, parts, whole, settings, ranks)
    if not report.batch_size:
        raise nothing_fits(report)
    return report


@contextmanager
def _left_as_it_was(functions: list[object]) -> Iterator[set[nn.Module]]:
    """Yields the modules that these functions name, which would otherwise be left with fake weights or gradients."""
    inventory = Inventory(WrappedModel(nn.Module()), functions)
    with closing(SavedState(inventory, watches_all_weights=True, copies_gradients=False)) as state:
        try:
            with state.copy_on_write.watch():
                yield set(inventory.modules)
        finally:
            state.restore()


def _tensors_of(modules: list[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        yield from (*module.parameters(recurse=False), *module.buffers(recurse=False))
        yield from (each for each in vars(module).values() if isinstance(each, Tensor))


@contextmanager
def _sharded(model: nn.Module, world_size: int, fake_mode: Any, tracer: ShapeTracer) -> Iterator[None]:
    """Apply torch's own FSDP2, as the first of this many ranks."""
    from torch.distributed.fsdp import fully_shard

    if dist.is_initialized():
        raise InvalidArgumentError("sharded=True plays all the ranks itself. Call it before init_process_group.")
    resize = torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, nbytes: int) -> None:
        with tracer.as_one_operator("empty.memory_format"):  # which is how FSDP's first step makes these storages
            resize(storage, nbytes)
            tracer.add(storage)

    dist.init_process_group("fake", rank=0, world_size=world_size, store=fake_store())
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (world_size,))
        with fake_mode:
            for module in (*blocks_of(model), model):
                fully_shard(module, mesh=mesh)
        with mock.patch.object(torch.UntypedStorage, "resize_", counted_resize):
            yield
    finally:
        dist.destroy_process_group()


def _report(
    forecast: Forecast,
    held_bytes: int,
    parts: Breakdown,
    step: UndecoratedStep,
    settings: SearchSettings,
    ranks: _Ranks,
) -> Report:
    limit = settings.limit_bytes(None) or 0
    outside = CONTEXT_BYTES + NCCL_BYTES * (ranks.world_size > 1)
    buckets = parts.gradients_bytes if ranks.world_size > 1 and not ranks.sharded else 0  # DDP's
    tensors = replace(forecast, curves=[curve.plus(Curve(buckets)) for curve in forecast.curves])
    budget, highest = settings.budget_bytes(limit) or 0, highest_curves(tensors)
    fits = cache(lambda size: would_fit(forecast.moves, size, budget - outside - buckets - held_bytes))
    for fragmentation in _FRAGMENTATION if forecast.moves else [_UNSIMULATED_FRAGMENTATION]:
        curves = [Curve(outside).plus(curve, 1 + fragmentation) for curve in highest]
        largest = settings.round_down(Forecast(curves).largest_batch_size(budget))
        batch_size = min(largest, settings.round_down(settings.max_batch_size or largest))
        batch_size = batch_size if batch_size >= settings.smallest_batch_size else 0
        if not batch_size or fits(batch_size):
            break
    shown = batch_size or settings.smallest_batch_size
    peak = int(tensors.peak_bytes(shown))
    breakdown = parts.completed(peak, int(tensors.peak_bytes(0)), int(peak * fragmentation), outside)
    missing = int(Forecast(curves).peak_bytes(shown)) - budget
    allowances = f"{format_bytes(outside)} for CUDA itself and {fragmentation:.0%} for fragmentation"
    return Report(
        batch_size=batch_size,
        limited_by="memory_limit" if batch_size in (largest, 0) else "max_batch_size",
        limit_bytes=limit,
        total_bytes=limit,
        missing_bytes=None if batch_size else missing,
        headroom=settings.headroom,
        device="cuda" if ranks.world_size == 1 else f"each of {ranks.world_size} GPUs",
        breakdown=breakdown,
        activations_by_module=dict(list(forecast.growth_by_owner(shown).items())[:MODULES_NAMED]),
        advice=advise(
            Evidence(step.model, breakdown, limit, None, is_short=batch_size in (largest, 0), fits=bool(batch_size))
        ),
        notes=[
            f"This is an estimate: nothing was run. It allows {allowances}, and nothing for cuDNN's workspaces. "
            "Confirm it on the card with autobatch.tune.",
            *step.notes(),
        ],
        curves=curves,
        accumulation_steps=settings.accumulation_steps,
        is_estimate=True,
    )
