"""Working out how to call a model on a batch, when the user gave no `step`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autobatch.data.structure import is_sequence, moved_to, tensors_in
from autobatch.distributed.model import unwrapped
from autobatch.errors import InvalidArgumentError
from autobatch.patching import patched
from autobatch.step.losses import loss_in

LossFunction = Callable[[Any, Any], Tensor]
_TARGET_NAMES = ("target", "targets", "label", "labels")


class InferredCall:
    """`step(batch)` for a plain model: moves the batch, calls the model, and in training returns a loss."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction | None, device: torch.device, *, is_training: bool
    ) -> None:
        self._model, self._loss_fn, self._device, self._is_training = model, loss_fn, device, is_training
        self.stand_in: str | None = None
        self.last_call: str | None = None

    def __call__(self, batch: Any) -> Any:
        args, kwargs, target = self._arguments(batch)
        inputs = [f"batch[{index}]" for index in range(len(args))] if isinstance(batch, list | tuple) else ["batch"]
        self.last_call = f"model({', '.join([f'{name}=...' for name in kwargs] or inputs)})"
        classes = _classes_needed(target) if self._loss_fn is None else None  # while it is still on the host
        args, kwargs, target = moved_to(self._device, (args, kwargs, target))
        output = self._model(*args, **kwargs)
        if self._loss_fn is not None:
            return self._loss_fn(output, target)
        if (loss := loss_in(output)) is not None or not self._is_training:
            return loss
        outputs = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
        if not outputs:
            raise _cannot_infer(None, f"the model's output, a {type(output).__name__}, holds no float tensor")
        outputs = [tensor for tensor in outputs if tensor.requires_grad] or outputs
        if terms := [tensor for tensor in outputs if not tensor.ndim and self._takes_target(len(args) - 1)]:
            return sum(terms[1:], terms[0])
        self.stand_in, loss = _stand_in(outputs[0], target, classes)
        return sum((tensor.sum() for tensor in outputs[1:]), loss)  # so that backward reaches every head

    def _takes_target(self, position: int) -> bool:
        names = list(_signature(self._model).parameters)
        return 0 < position < len(names) and names[position] in _TARGET_NAMES

    def _arguments(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The model's arguments and the target."""
        fields = tuple(batch) if isinstance(batch, list | tuple) and not _is_samples(batch) else (batch,)
        readings = [(fields[:-1], fields[-1])] if len(fields) > 1 else []
        if self._loss_fn is None and self._takes_target(len(fields) - 1):
            # A model may do far less without its optional target, such as predict only the last token.
            readings.insert(0, (fields, fields[-1]))
        elif self._loss_fn is None:
            readings.append((fields, None))
        elif not readings:
            raise _cannot_infer(batch, "loss_fn= needs (input, target) batches")
        signature = _signature(self._model)
        problem = ""
        for inputs, target in readings:
            is_keywords = len(inputs) == 1 and isinstance(inputs[0], Mapping)
            args, kwargs = ((), dict(inputs[0])) if is_keywords else (inputs, {})
            try:
                signature.bind(*args, **kwargs)
            except TypeError as mismatch:
                problem = problem or f"{type(unwrapped(self._model)).__name__}.forward: {mismatch}"
            else:
                return args, kwargs, target
        raise _cannot_infer(batch, problem)


class LightningCall:
    """`step(batch)` for a LightningModule that has no Trainer."""

    def __init__(self, module: Any, device: torch.device, *, is_training: bool) -> None:
        if is_training and not module.automatic_optimization:
            raise _cannot_infer(None, "a LightningModule with manual optimization runs only under a Trainer")
        self._module, self._device = module, device
        self._hook = "training_step" if is_training else evaluation_hook(module)

    def __call__(self, batch: Any) -> Any:
        module = self._module
        batch = module.on_before_batch_transfer(batch, 0)
        batch = module.on_after_batch_transfer(module.transfer_batch_to_device(batch, self._device, 0), 0)
        hook = getattr(module, self._hook)
        with patched(module, "log", lambda *args, **kwargs: None):
            return hook(batch, 0) if len(inspect.signature(hook).parameters) > 1 else hook(batch)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Those of `configure_optimizers`, or none if it needs a Trainer."""
        if not _overrides(self._module, "configure_optimizers"):
            return []
        try:
            configured = self._module.configure_optimizers()
        except RuntimeError as error:
            if "Trainer" in str(error):
                return []
            raise
        return list(_optimizers_in(configured))


def is_lightning_module(model: nn.Module) -> bool:
    return any(base.__name__ == "LightningModule" for base in type(model).__mro__)


def evaluation_hook(module: Any) -> str:
    hooks = ("validation_step", "test_step", "predict_step", "training_step")
    return next((hook for hook in hooks if _overrides(module, hook)), "predict_step")


def _overrides(module: Any, hook: str) -> bool:
    return not getattr(module, hook).__qualname__.startswith("LightningModule.")


def _optimizers_in(configured: Any) -> Iterator[torch.optim.Optimizer]:
    if isinstance(configured, torch.optim.Optimizer):
        yield configured
    elif isinstance(configured, Mapping | list | tuple):
        for item in configured.values() if isinstance(configured, Mapping) else configured:
            yield from _optimizers_in(item)


def _signature(model: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(unwrapped(model).forward)
    except ValueError:  # TorchScript
        return inspect.signature(lambda *args, **kwargs: None)


def _is_samples(batch: Any) -> bool:
    return is_sequence(batch) and all(isinstance(item, str) for item in batch)


def _classes_needed(target: Any) -> int | None:
    """How many classes the target implies, if it holds class indices."""
    if not isinstance(target, Tensor) or target.dtype != torch.int64 or not target.numel():
        return None
    lowest, highest = (int(value) for value in target.aminmax())
    return highest + 1 if lowest >= 0 or lowest == -100 else None


def _stand_in(scores: Tensor, target: Any, classes: int | None) -> tuple[str, Tensor]:
    if classes is not None and scores.ndim == target.ndim + 1:
        if scores.shape[:-1] == target.shape and scores.shape[-1] >= classes:
            return "cross-entropy", functional.cross_entropy(scores.flatten(0, -2), target.flatten())
        if (scores.shape[0], *scores.shape[2:]) == target.shape and scores.shape[1] >= classes:
            return "cross-entropy", functional.cross_entropy(scores, target)
    if isinstance(target, Tensor) and (target.shape, target.dtype) == (scores.shape, scores.dtype):
        return "mean square error", functional.mse_loss(scores, target)
    return "mean square", scores.square().mean()


def _cannot_infer(batch: Any, problem: str) -> InvalidArgumentError:
    if isinstance(batch, Mapping) and batch:
        inputs, target = (f"batch[{key!r}]" for key in (next(iter(batch)), list(batch)[-1]))
    else:
        inputs, target = ("batch[0]", "batch[-1]") if isinstance(batch, list | tuple) else ("batch", "batch")
    return InvalidArgumentError(
        f"autobatch cannot tell how to run the model on this batch: {problem}. Say how with step=, for example:\n\n"
        "    def step(batch):\n"
        f"        output = model({inputs}.to(device))\n"
        f"        return loss_fn(output, {target}.to(device))\n\n"
        "    autobatch.find_batch_size(model, loader, step=step)"
    )
