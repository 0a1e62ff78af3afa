"""`train_step`, `custom_step` and `infer_step`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from autobatch.errors import InvalidArgumentError
from autobatch.guard.custom import CustomWork
from autobatch.guard.loop import MicroBatchLoop
from autobatch.guard.pacing import Pacer
from autobatch.guard.pieces import Cutter, Split
from autobatch.guard.step import GuardedStep
from autobatch.guard.training import TrainWork
from autobatch.guard.update import Update
from autobatch.guard.weights import Weighing, Weight
from autobatch.guard.work import InferWork, Work
from autobatch.parallel.model import WrappedModel
from autobatch.recovery.optimizers import as_optimizers
from autobatch.recovery.reachable import stateful_objects
from autobatch.settings import GuardSettings

Result = TypeVar("Result")
Decorator = Callable[[Callable[..., Result]], GuardedStep[Result]]


def train_step(
    model: nn.Module | str,
    optimizer: Optimizer | Iterable[Optimizer] | str | None = None,
    *,
    scaler: torch.amp.GradScaler | str | None = None,
    clip_grad_norm: float | None = None,
    weight: Weight | None = None,
    min_micro_batch_size: int = 1,
    split: Split | None = None,
    on_unfit: Literal["raise", "skip"] = "raise",
    memory_limit: float | str | None = None,
) -> Decorator[Result]:
    """Decorate a function of a batch that returns its mean loss, or `(loss, extras)`.

    autobatch runs backward and, given an optimizer, clips, updates and clears the gradients. After an out-of-memory
    error it redoes the batch in micro-batches, for the same update. The step returns the detached result.

    Args:
        model: The model, already wrapped or compiled. On a method, this, `optimizer` and `scaler` may be names of
            the instance's attributes, or `"self"`.
        optimizer: One or several. With none, gradients add to `.grad`.
        scaler: Scales the loss, and is stepped and updated along with the optimizer.
        clip_grad_norm: The most that the gradient's norm may be, over all ranks.
        weight: `weight(piece)` gives the loss's denominator for a piece. `"sum"` is for a summed loss. The default
            is `"rows"`, or for a Hugging Face model its counted labels.
        min_micro_batch_size: No piece has fewer rows.
        split: `split(batch, micro_batch_size)` gives pieces of that many rows, the last of which may have fewer.
        on_unfit: If the smallest piece does not fit, raise `NothingFitsError`, or drop the batch and return None.
        memory_limit: A hard cap on a GPU. On a CPU, pieces are sized from a measurement of each new shape.
    """

    def work(wrapped: WrappedModel, _: object, optimizer: Any, scaler: Any) -> Work:
        update = Update(wrapped, as_optimizers(optimizer), scaler, clip_grad_norm)
        return TrainWork(wrapped, Weighing(wrapped.module, weight), update)

    if not isinstance(optimizer, str):
        optimizer = as_optimizers(optimizer)  # it may be a generator
    return _decorator(work, [model, optimizer, scaler], min_micro_batch_size, split, on_unfit, memory_limit)


def custom_step(
    model: nn.Module | str,
    *optimizers: Optimizer | str,
    min_micro_batch_size: int = 1,
    split: Split | None = None,
    on_unfit: Literal["raise", "skip"] = "raise",
    memory_limit: float | str | None = None,
) -> Decorator[Result]:
    """Decorate a function of a batch that runs its own backward passes and updates.

    After an out-of-memory error it is called on smaller pieces, and its outputs are joined. Each sample reaches each
    update once, so the updates become smaller and more. The other arguments are those of `train_step`.
    """

    def work(_: WrappedModel, function: object, *optimizers: Any) -> Work:
        unnamed = [thing for thing in stateful_objects([function]) if isinstance(thing, Optimizer)]
        return CustomWork([*(each for optimizer in optimizers for each in as_optimizers(optimizer)), *unnamed])

    return _decorator(work, [model, *optimizers], min_micro_batch_size, split, on_unfit, memory_limit)


def infer_step(
    model: nn.Module | str,
    *,
    min_micro_batch_size: int = 1,
    split: Split | None = None,
    on_unfit: Literal["raise", "skip"] = "raise",
    memory_limit: float | str | None = None,
) -> Decorator[Result]:
    """Decorate a function of a batch that returns outputs. It runs with gradients off, in the model's own mode.

    After an out-of-memory error it is called on pieces, and its outputs are joined. The other arguments are those of
    `train_step`.
    """
    return _decorator(lambda *_: InferWork(), [model], min_micro_batch_size, split, on_unfit, memory_limit)


def _decorator(
    make_work: Callable[..., Work],
    subjects: list[Any],
    min_micro_batch_size: int,
    split: Split | None,
    on_unfit: str,
    memory_limit: float | str | None,
) -> Decorator[Result]:
    """`subjects` are the model and whatever else `make_work` takes, any of which may be an attribute's name."""
    settings = GuardSettings.checked(
        min_micro_batch_size=min_micro_batch_size, on_unfit=on_unfit, memory_limit=memory_limit
    )
    Cutter(split)
    if not any(isinstance(subject, str) for subject in subjects):  # a mistake should show where it was made
        make_work(WrappedModel(subjects[0]), None, *subjects[1:])

    def make_loop(owner: object, roots: Callable[[], list[object]], pacer: Pacer) -> MicroBatchLoop:
        model, *others = (_looked_up(subject, owner) for subject in subjects)
        wrapped = WrappedModel(model)
        work = make_work(wrapped, roots(), *others)
        return MicroBatchLoop(wrapped, work, settings, split, lambda: [*others, *roots()], pacer)

    return lambda function: GuardedStep(function, make_loop)


def _looked_up(subject: Any, owner: object) -> Any:
    if not isinstance(subject, str):
        return subject
    if owner is None:
        raise InvalidArgumentError(f"{subject!r} names an attribute, which works only on a method. Pass the object.")
    try:
        return owner if subject == "self" else operator.attrgetter(subject)(owner)
    except AttributeError as missing:
        raise InvalidArgumentError(f"The decorator names {subject!r}, but {missing}.") from None
