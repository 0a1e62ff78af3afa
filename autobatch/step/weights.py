"""Each micro-batch's share of the batch's loss. A wrong one gives a wrong gradient silently, so the rule is checked."""

from __future__ import annotations

import inspect
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import Tensor, nn

from autobatch.data.micro_batches import Batch
from autobatch.data.structure import leaves, name_of
from autobatch.errors import InvalidArgumentError
from autobatch.step.autograd import nodes_behind

Weight = Callable[[Any], float | Tensor] | Literal["rows", "sum"]
logger = logging.getLogger("autobatch")
_IGNORED = -100
_MEAN, _SUM = 1, 2
_LOSS_DEPTH = 6
# The causal models that expect labels which are already shifted.
_UNSHIFTED = frozenset(
    {"bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp", "pegasus", "plbart"}
    | {"prophetnet", "trocr", "whisper", "xlnet"}
)


def check_weight(weight: Weight | None) -> Weight | None:
    if not (weight is None or callable(weight) or weight in ("rows", "sum")):
        raise InvalidArgumentError(f'weight must be a function of a micro-batch, "rows" or "sum", not {weight!r}.')
    return weight


class Weighing:
    """The rule by which micro-batches are weighted."""

    def __init__(self, model: nn.Module, weight: Weight | None) -> None:
        self._weight = check_weight(weight)
        self._transformer = _transformer_in(model)
        self._has_warned = False

    def rule_for(self, batch: Any) -> str:
        if self._weight is not None:
            return "weight(micro_batch)" if callable(self._weight) else self._weight
        if self._transformer is None or not isinstance(batch, Mapping):
            return "rows"
        if batch.get("num_items_in_batch") is not None:  # the model then divides by that, not by its own count
            return "sum"
        labels = batch.get("labels")
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return "rows"
        return "counted labels, shifted" if _shifts_labels(self._transformer) else "counted labels"

    def shares(self, micro_batches: list[Batch]) -> list[float]:
        """What to multiply each micro-batch's loss by."""
        rule = self.rule_for(micro_batches[0].data)
        weights = [0.0 if micro_batch.is_padding else self._weigh(micro_batch, rule) for micro_batch in micro_batches]
        if not any(weights):  # nothing counts, so the whole batch's loss is whatever its parts' are
            weights = [0.0 if micro_batch.is_padding else micro_batch.rows for micro_batch in micro_batches]
        return weights if rule == "sum" else [weight / sum(weights) for weight in weights]

    def _weigh(self, micro_batch: Batch, rule: str) -> float:
        if callable(self._weight):
            return _checked_weight(self._weight(micro_batch.data))
        if rule in ("rows", "sum"):
            return micro_batch.rows if rule == "rows" else 1.0
        labels = micro_batch.data.get("shift_labels")
        if labels is None:
            labels = micro_batch.data["labels"][..., 1:] if rule.endswith("shifted") else micro_batch.data["labels"]
        return float((labels.cpu() != _IGNORED).sum())

    def check(self, batch: Any, loss: Tensor) -> None:
        """Raise if the default rule would be wrong. Reads values, so it waits for the device."""
        if callable(self._weight):
            _checked_weight(self._weight(batch))
        elif self._weight is None and (rule := self.rule_for(batch)) != "sum":
            self._check_batch(batch, rule)
            self._check_loss(loss, rule)

    def _check_batch(self, batch: Any, rule: str) -> None:
        for path, leaf in leaves(batch) if rule == "rows" else ():
            if isinstance(leaf, Tensor) and _may_be_labels(leaf) and (leaf.cpu() == _IGNORED).any():
                raise _needs_weight(
                    f"{name_of(path)} contains {_IGNORED}", f"({name_of(path, 'micro_batch')} != -100).sum()"
                )

    def _check_loss(self, loss: Tensor, rule: str) -> None:
        """Look at the last operators of the loss for signs that it is not the mean that the default rule assumes."""
        for node in nodes_behind([loss], _LOSS_DEPTH):
            reduction = getattr(node, "_saved_reduction", None)
            if reduction == _SUM and node is loss.grad_fn:
                raise InvalidArgumentError(
                    'The loss is a sum, but micro-batches are weighted as for a mean. Pass weight="sum".'
                )
            if reduction != _MEAN or rule != "rows" or not node.name().startswith("NllLoss"):
                continue
            if node._saved_weight is not None:
                raise _needs_weight("The loss has class weights", "class_weights[targets].sum()")
            ignored = node._saved_ignore_index - (2**64 if node._saved_ignore_index >= 2**63 else 0)
            if (node._saved_target.cpu() == ignored).any():
                raise _needs_weight(f"The loss ignores targets of {ignored}", f"(targets != {ignored}).sum()")
        if loss.grad_fn is not None and loss.grad_fn.name() == "SumBackward0" and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The loss ends in .sum(), but micro-batches are weighted as for a mean. If it is a sum over the "
                'batch, pass weight="sum", or a split batch will get too small a gradient. '
                'weight="rows" silences this.'
            )


def _checked_weight(given: Any) -> float:
    if not (getattr(given, "ndim", 0) == 0 and hasattr(given, "__float__") and 0 <= float(given) < math.inf):
        raise InvalidArgumentError(f"weight(micro_batch) must give one finite number, 0 or more, but gave {given!r}.")
    return float(given)


def _may_be_labels(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.element_size() >= 4 and not tensor.is_complex()


def _needs_weight(finding: str, denominator: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{finding}, so rows do not count equally and a split batch would get a wrong gradient. Give the loss's "
        f'denominator, such as weight=lambda micro_batch: {denominator}, or weight="rows" if rows do count equally.'
    )


def _transformer_in(model: nn.Module) -> Any:
    """The Hugging Face model that takes the labels, also from inside PEFT or a LightningModule, if there is one."""
    found = [
        module
        for module in model.modules()
        if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
        and "labels" in inspect.signature(type(module).forward).parameters
    ]
    inner = {id(module) for module in found[0].modules()} if found else set()
    is_alike = all(id(module) in inner or _shifts_labels(module) == _shifts_labels(found[0]) for module in found)
    return found[0] if found and is_alike else None


def _shifts_labels(model: Any) -> bool:
    config = model.config
    if getattr(config, "is_encoder_decoder", False) or config.model_type in _UNSHIFTED:
        return False
    return bool(model.can_generate()) and not type(model).__name__.endswith("ForMaskedLM")
