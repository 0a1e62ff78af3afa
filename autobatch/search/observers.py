"""What a probe notes for the report: which module holds each allocation, and which gradients are never used."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autobatch.data.structure import tensors_in
from autobatch.distributed.model import WrappedModel
from autobatch.memory.storages import local_bytes
from autobatch.patching import for_this_thread
from autobatch.step.autograd import leaves_behind, on_backward

_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(\.|$)")
_LAYER_NUMBER = re.compile(r"\b\d+(?=\.)")


@contextmanager
def modules_labelled(model: nn.Module, labelled: Callable[[str], Any]) -> Iterator[None]:
    """Put each allocation of a forward pass down to the innermost module running. Repeated blocks share a name."""
    running: list[Any] = []

    def leave(*_: object) -> None:
        if running:
            running.pop().__exit__(None, None, None)

    def enter(label: str, *_: object) -> None:
        running.append(labelled(label))
        running[-1].__enter__()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            label = _LAYER_NUMBER.sub("*", _WRAPPER_NAMES.sub("", name).rstrip("."))
            if label and not isinstance(module, torch.jit.ScriptModule):
                label = f"{label} ({type(module).__name__})"
                hooks.enter_context(module.register_forward_pre_hook(for_this_thread(partial(enter, label))))
                hooks.enter_context(module.register_forward_hook(for_this_thread(leave), always_call=True))
        yield


class OutputSize:
    """Notes how many bytes the model returns for each sample, which a loop may hold on to during the next step."""

    def __init__(self, model: WrappedModel) -> None:
        self._model, self.sample_bytes = model, 0.0

    def watching(self, batch_size: int) -> AbstractContextManager[object]:
        def note(_: nn.Module, args: Any, output: Any) -> None:
            self.sample_bytes = local_bytes(tensors_in(output)) / batch_size

        module = self._model.module
        return nullcontext() if isinstance(module, torch.jit.ScriptModule) else module.register_forward_hook(note)


class IdleGradients:
    """Notes which of the model's weights get a gradient while something else is being optimised."""

    def __init__(self, model: WrappedModel) -> None:
        self._model = model
        self._reached: set[int] = set()
        self._has_other_leaves = self._has_watched = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Only the first trial is looked at."""
        with nullcontext() if self._has_watched or self._model.is_sharded else on_backward(self._note):
            yield
        self._has_watched = True

    def _note(self, tensors: Any) -> None:
        leaves = {id(leaf) for leaf in leaves_behind(tensors_in(tensors))}
        own = {id(parameter) for parameter in self._model.parameters()}
        self._reached |= leaves & own
        self._has_other_leaves |= bool(leaves - own)

    def idle_bytes(self, optimised: Iterable[Tensor]) -> int:
        optimised_ids = set(map(id, optimised))
        if not self._has_other_leaves and not optimised_ids & self._reached:
            return 0
        return local_bytes(p for p in self._model.parameters() if id(p) in self._reached - optimised_ids)
