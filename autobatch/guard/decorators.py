"""`train_step`, `custom_step` and `infer_step`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from autobatch.data.micro_batches import Split, Splitter
from autobatch.distributed.model import WrappedModel
from autobatch.guard.function import GuardedStep, Recipe
from autobatch.settings import GuardSettings
from autobatch.state.optimizers import as_optimizers
from autobatch.step.base import InferStep, Step, runs_later
from autobatch.step.custom import CustomStep
from autobatch.step.train import TrainStep
from autobatch.step.update import Update
from autobatch.step.weights import Weight

logger = logging.getLogger("autobatch")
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
    exact: bool = False,
    micro_batch_size: int | None = None,
    multiple_of: int = 1,
) -> Decorator[Result]:
    """Decorate a function of a batch that returns its loss, of any kind.

    autobatch runs backward and, given an optimizer, clips, updates and clears the gradients. After an out-of-memory
    error it makes the same update by gradient accumulation or, where that would change it, by chunking, checkpointing
    or offloading inside the model. The function may also return `(loss, extras)`, an output that has a `loss`, or a
    mapping of losses, which are added up. The step returns that, detached.

    Args:
        model: The model, already wrapped or compiled. On a method, this, `optimizer` and `scaler` may be names of
            the instance's attributes, or `"self"`.
        optimizer: One or several. With none, gradients add to `.grad`.
        scaler: Scales the loss, and is stepped and updated along with the optimizer.
        clip_grad_norm: The most that the gradient's norm may be, over all ranks.
        weight: Your word that micro-batches add up, and how: `weight(micro_batch)` gives the loss's denominator,
            `"rows"` is for a mean over rows and `"sum"` for a sum. By default this is found out.
        min_micro_batch_size: No micro-batch has fewer rows.
        split: `split(batch, micro_batch_size)` gives micro-batches of that many rows; the last may have fewer.
        on_unfit: If the smallest micro-batch does not fit, raise `NothingFitsError`, or skip the batch and return None.
        memory_limit: A hard cap on a GPU. On a CPU, the strategy is chosen from a forecast for each new shape.
        exact: If only a split that may change the result would fit, raise `NothingFitsError` rather than warn.
        micro_batch_size: The size to start from, such as the search's answer.
        multiple_of: Each micro-batch has a multiple of this many rows, as far as the batch allows.
    """
    if not isinstance(optimizer, str):
        optimizer = as_optimizers(optimizer)  # it may be a generator
    return _decorator(partial(_train_step, weight, clip_grad_norm), [model, optimizer, scaler], locals())


def custom_step(
    model: nn.Module | str,
    *optimizers: Optimizer | str,
    min_micro_batch_size: int = 1,
    split: Split | None = None,
    on_unfit: Literal["raise", "skip"] = "raise",
    memory_limit: float | str | None = None,
    exact: bool = False,
    micro_batch_size: int | None = None,
    multiple_of: int = 1,
) -> Decorator[Result]:
    """Decorate a function of a batch that runs its own backward passes and updates.

    After an out-of-memory error it first runs on the whole batch, with chunking, checkpointing or offloading inside the
    model. If that is not enough, it is called on micro-batches, with a warning: each sample then reaches each update
    once, so the updates become smaller and more. The other arguments are those of `train_step`.

    Args:
        exact: As for `train_step`. It also keeps the copies that undo an update if memory runs out after it.
    """
    return _decorator(_custom_step, [model, *optimizers], locals())


def infer_step(
    model: nn.Module | str,
    *,
    min_micro_batch_size: int = 1,
    split: Split | None = None,
    on_unfit: Literal["raise", "skip"] = "raise",
    memory_limit: float | str | None = None,
    exact: bool = False,
    micro_batch_size: int | None = None,
    multiple_of: int = 1,
    weight: Weight | None = None,
    join: Callable[[list[Any]], Any] | None = None,
    pad_value: float | None = None,
) -> Decorator[Result]:
    """Decorate a function of a batch that returns outputs. It runs with gradients off, in the model's own mode.

    After an out-of-memory error it is called on micro-batches, and its outputs are joined as they were seen to depend
    on the rows. The other arguments are those of `train_step`.

    Args:
        join: `join(outputs)` makes the whole batch's output from those of the micro-batches.
        pad_value: Pads outputs that differ in length. The default is the pad token of a generation config.
    """
    return _decorator(partial(_infer_step, weight, join, pad_value), [model], locals())


def _train_step(weight: Any, clip_grad_norm: Any, function: Any, model: Any, optimizer: Any, scaler: Any) -> Step:
    return TrainStep(function, Update(WrappedModel(model), as_optimizers(optimizer), scaler, clip_grad_norm), weight)


def _custom_step(function: Any, model: Any, *optimizers: Any) -> Step:
    return CustomStep(WrappedModel(model), function, [each for given in optimizers for each in as_optimizers(given)])


def _infer_step(weight: Any, join: Any, pad_value: Any, function: Any, model: Any) -> Step:
    return InferStep(WrappedModel(model), function, weight, join, pad_value)


def _decorator(make_step: Callable[..., Step], subjects: list[Any], arguments: dict[str, Any]) -> Decorator[Result]:
    recipe = Recipe(make_step, subjects, GuardSettings.among(arguments), Splitter(arguments["split"]).split)
    if not any(isinstance(subject, str) for subject in subjects):  # a mistake should show where it was made
        make_step(None, *subjects)

    def decorate(function: Callable[..., Result]) -> GuardedStep[Result]:
        if runs_later(function):
            logger.warning(
                "A generator's or an async function's code runs only after the call has returned, so the decorator "
                "neither guards it nor turns its gradients off. Decorate a plain function of one batch, and call that."
            )
        return GuardedStep(function, recipe)

    return decorate
