"""Running an operator for the analysis: repeatably, and without harm if the batch was split in the wrong way."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autobatch.data.structure import map_leaves
from autobatch.memory.storages import detached, is_ordinary_subclass, tensors_among
from autobatch.strategies.analysis.sites import Site, current_site, is_wrappers_own
from autobatch.torch_internals import (
    fake_tensor_errors_unlogged,
    fake_tensor_mode,
    is_fake,
    name_of_operator,
    named_arguments,
)

# What a random operator gives instead. Dropout keeps everything, and nothing is zero, so that every term counts.
_FIXED = {"bernoulli": 1, "exponential": 1, "normal": 0.5, "randn": 0.5, "rand": 0.75, "uniform": 0.75, "poisson": 1}
_READ_A_NUMBER = ("_local_scalar_dense", "equal", "allclose")
_MOST_ZEROS_READ = 8


class SafeRunner:
    """With `is_fake`, whatever depends on a parameter is only a shape, and takes no memory.

    Where the step reads a number from such a tensor, it gets what `like` read at that line, or else zero.
    """

    def __init__(self, *, is_fake: bool = False, like: SafeRunner | None = None) -> None:
        self._fake_mode: Any = fake_tensor_mode() if is_fake else None
        self.is_fake, self.has_made_up_number, self.has_made_up_mask = is_fake, False, False
        self._read, self._zeros_read = defaultdict[Site, list[Any]](list), 0
        self._read_before = {} if like is None else like._read

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = name_of_operator(operator), named_arguments(operator, args, kwargs)
        tensors = tensors_among((args, kwargs))
        is_fake_call = self.is_fake and any(map(_makes_fakes, tensors)) and not is_wrappers_own()
        if name in _READ_A_NUMBER:
            site = current_site()
            number = self._made_up(site, name, args[0]) if is_fake_call else operator(*args, **kwargs)
            self._read[site].append(number)
            return number
        if is_fake_call:
            operator, args = self._with_known_shape(name, operator, args)
            if any(map(is_ordinary_subclass, tensors)):  # fake tensors refuse to meet one
                args, kwargs = map_leaves(
                    lambda x: detached(x) if is_ordinary_subclass(x) else x, (tuple(args), kwargs)
                )
            with self._fake_mode, fake_tensor_errors_unlogged():
                return operator(*args, **kwargs)
        changes: dict[str, Any] = {"dropout_p": 0.0, "dropout": 0.0, **({"p": 0.0} if name == "native_dropout" else {})}
        if not all(each.is_cpu for each in tensors):
            changes |= _indices_in_range(name, given)
        args = [changes.get(key, value) for key, value in zip(given, args, strict=False)]
        result = operator(*args, **{key: changes.get(key, value) for key, value in kwargs.items()})
        if (value := _FIXED.get(name.removesuffix("_like"))) is not None:
            result.fill_(value)
        elif name.removesuffix("_like") in ("randint", "random"):
            result.fill_(
                ((given.get("low") or given.get("from") or 0) + (given.get("high") or given.get("to") or 1)) // 2
            )
        elif name == "multinomial" and given["num_samples"] <= given["self"].shape[-1]:
            result.copy_(given["self"].topk(given["num_samples"]).indices)
        return result

    def _made_up(self, site: Site, name: str, tensor: Tensor) -> Any:
        self.has_made_up_number = True
        if seen := self._read_before.get(site):
            return seen[len(self._read[site]) % len(seen)]
        self._zeros_read += 1
        # A loop that waits for another value would never end.
        if self._zeros_read > _MOST_ZEROS_READ or name != "_local_scalar_dense":
            raise RuntimeError("the step reads values that were not worked out")
        return torch.zeros((), dtype=tensor.dtype).item()

    def _with_known_shape(self, name: str, operator: Any, args: Any) -> tuple[Any, Any]:
        """Fake tensors cannot tell how much a mask selects, so this gives a call that needs no mask for that."""
        if name == "index":
            return operator, (args[0], [each for index in args[1] for each in self._without_mask(index)])
        if name == "masked_select":
            repeats = math.prod(torch.broadcast_shapes(args[0].shape, args[1].shape)) // max(args[1].numel(), 1)
            return partial(torch.empty, dtype=args[0].dtype, device=args[0].device), [self._count(args[1]) * repeats]
        if name == "nonzero":
            return partial(torch.empty, dtype=torch.long, device=args[0].device), [self._count(args[0]), args[0].ndim]
        return operator, args

    def _without_mask(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or not _is_mask(index):
            return [index]
        return [torch.zeros((), dtype=torch.long, device="cpu").expand(self._count(index))] * index.ndim

    def _count(self, mask: Tensor) -> int:
        """A mask that has no values selects everything."""
        self.has_made_up_mask |= is_fake(mask)
        return mask.numel() if is_fake(mask) else int(mask.count_nonzero())


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _makes_fakes(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) or is_fake(tensor)


def _indices_in_range(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """On a GPU an index out of range loses the device, and a few rows on their own may well have one."""

    def clamped(index: Tensor | None, length: int, lowest: int = 0) -> Tensor | None:
        return index if index is None or _is_mask(index) else index.clamp(lowest, length - 1)

    if name == "embedding":
        return {"indices": clamped(given["indices"], len(given["weight"]))}
    if name.startswith("nll_loss") and name.endswith("forward"):
        target, classes = given["target"], given["self"].shape[min(1, given["self"].ndim - 1)]
        return {"target": target.where(target == given["ignore_index"], target.clamp(0, classes - 1))}
    if (
        name.startswith(("index", "gather", "scatter"))
        and isinstance(given.get("index"), Tensor)
        and given["self"].ndim
    ):
        return {"index": clamped(given["index"], given["self"].shape[given["dim"]])}
    if name in ("index", "index_put", "_index_put_impl"):
        lengths, indices = list(given["self"].shape), []
        for index in given["indices"]:
            indices.append(clamped(index, lengths[0], -lengths[0]))
            del lengths[: index.ndim if index is not None and _is_mask(index) else 1]
        return {"indices": indices}
    return {}
