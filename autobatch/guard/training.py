"""The work of `train_step`: weighted micro-batches that add up to the whole batch's gradient, then one update."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autobatch.data.structure import map_leaves, tensors_in
from autobatch.errors import InvalidArgumentError, UnsupportedError
from autobatch.guard.update import Update
from autobatch.guard.weights import Weighing
from autobatch.guard.work import Attempt, Call, Work, detached, joined
from autobatch.parallel.model import WrappedModel
from autobatch.parallel.ranks import OneRank
from autobatch.recovery.backward import on_backward
from autobatch.recovery.graphs import leaves_behind, silence

logger = logging.getLogger("autobatch")


class TrainWork(Work):
    def __init__(self, model: WrappedModel, weighing: Weighing, update: Update) -> None:
        self._model, self._weighing, self.update = model, weighing, update
        self.accumulates = not update.optimizers
        self._has_inputs_with_gradients = False

    def other_leaves(self, call: Call, batch: Any, ranks: OneRank) -> list[Tensor]:
        given = (batch, call.args, call.kwargs) if call.args or call.kwargs else batch
        inputs = [tensor for tensor in tensors_in(given) if tensor.requires_grad]
        self._has_inputs_with_gradients = bool(inputs)
        if not inputs:
            return []
        upstream = leaves_behind([tensor for tensor in inputs if tensor.grad_fn is not None])
        if ranks.world_size > 1 and any(isinstance(leaf, nn.Parameter) for leaf in upstream):
            raise UnsupportedError(
                "An input carries a graph through a module that ran before the step. With several ranks, that "
                "module's backward pass cannot be redone. Run its forward pass inside the decorated function."
            )
        return [*upstream, *(tensor for tensor in inputs if tensor.grad_fn is None)]

    def run(self, attempt: Attempt) -> Any:
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return TrainWork.run(self, attempt)
        if len(attempt.pieces) == 1 and not self._has_inputs_with_gradients:
            (whole,) = attempt.pieces
            result = self._run_piece(attempt.call, whole.batch, float(not whole.is_padding), attempt)
        else:
            result = self._run_pieces(attempt)
        self.update.prepare(attempt.memory)
        if not attempt.is_trial:
            self.update.check_room(attempt.memory, is_memory_tight=attempt.is_memory_tight)
        return result

    def _run_pieces(self, attempt: Attempt) -> Any:
        pieces = attempt.pieces
        shares = self._weighing.shares(pieces) if len(pieces) > 1 else [float(not pieces[0].is_padding)]
        boundary = _Boundary() if self._has_inputs_with_gradients else None
        outputs = []
        for index, (piece, share) in enumerate(zip(pieces, shares, strict=True)):
            call, batch = attempt.call, piece.batch
            if boundary is not None:
                call, batch = Call(call.function, *boundary.cross((call.args, call.kwargs))), boundary.cross(batch)
            with self._model.deferred_sync() if index < len(pieces) - 1 else nullcontext():
                outputs.append(self._run_piece(call, batch, share, attempt))
        if boundary is not None:
            boundary.backward()
        return outputs[0] if len(pieces) == 1 else self.join(outputs, attempt, shares)

    def _run_piece(self, call: Call, batch: Any, share: float, attempt: Attempt) -> Any:
        output = self._call_refusing_backward(call, batch) if attempt.is_first else call(batch)
        if (loss := self.loss_of(output)) is None:
            return None
        if attempt.is_first or (len(attempt.pieces) > 1 and not attempt.is_trial):
            try:
                self._weighing.check(batch, loss)
            except InvalidArgumentError as error:
                if len(attempt.pieces) > 1:
                    raise
                self.doubt(error)
        result = detached(output)
        del output  # extras may hold activations that backward would free
        if not share:
            silence([loss])
        self.backward(loss if share in (0, 1) else loss * share)
        return result

    def loss_of(self, output: Any) -> Tensor | None:
        loss = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            found = type(loss).__name__
            if isinstance(loss, Tensor):
                found = f"a tensor of shape {tuple(loss.shape)}" if loss.requires_grad else "a tensor with no gradient"
            raise InvalidArgumentError(
                f"A train_step must return its mean loss, or (loss, extras), but it returned {found}. If it runs its "
                "own backward pass, use autobatch.custom_step."
            )
        return loss

    def backward(self, loss: Tensor) -> None:
        self.update.scale(loss).backward()

    def join(self, outputs: list[Any], attempt: Attempt, shares: list[float]) -> Any:
        kept = [index for index, output in enumerate(outputs) if output is not None]  # Lightning lets a step skip
        outputs, pieces, shares = (
            [outputs[i] for i in kept],
            [attempt.pieces[i] for i in kept],
            [shares[i] for i in kept],
        )
        if not any(shares):
            return None
        if not isinstance(outputs[0], tuple):
            return _weighted_sum(outputs, shares)
        means = [share / sum(shares) for share in shares]
        extras = (joined(list(column), pieces, means) for column in list(zip(*outputs, strict=True))[1:])
        return _weighted_sum([output[0] for output in outputs], shares), *extras

    def finish(self) -> None:
        self.update.apply()

    def finish_trial(self) -> None:
        self.update.step()

    def on_first_split(self, batch: Any) -> None:
        logger.info("Pieces are weighted by: %s.", self._weighing.rule_for(batch))

    def _call_refusing_backward(self, call: Call, batch: Any) -> Any:
        def refuse(_: object) -> NoReturn:
            raise InvalidArgumentError(
                "This function runs its own backward pass, which train_step does for it. Return the loss instead, or "
                "decorate it with autobatch.custom_step."
            )

        with on_backward(refuse):
            return call(batch)


def _weighted_sum(losses: list[Tensor], shares: list[float]) -> Tensor:
    return torch.stack([loss * share for loss, share in zip(losses, shares, strict=True) if share]).sum(0)


class _Boundary:
    """Stands between the step and inputs that need gradients, so that what lies behind them is traversed once."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def cross(self, inputs: Any) -> Any:
        return map_leaves(self._stand_in, inputs)

    def _stand_in(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.grad_fn is None:
            return leaf
        return self._stand_ins.setdefault(id(leaf), (leaf, leaf.detach().requires_grad_()))[1]

    def backward(self) -> None:
        if used := [(leaf, stand_in.grad) for leaf, stand_in in self._stand_ins.values() if stand_in.grad is not None]:
            # The graph is kept, because the attempt may yet fail.
            torch.autograd.backward([leaf for leaf, _ in used], [grad for _, grad in used], retain_graph=True)
