"""What the micro-batch loop runs, and the simplest kind of it: inference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autobatch.data.joining import join
from autobatch.data.structure import map_leaves
from autobatch.errors import InvalidArgumentError
from autobatch.guard.pieces import Piece
from autobatch.memory.device import DeviceMemory
from autobatch.parallel.ranks import OneRank


@dataclass
class Call:
    """The user's function, with its further arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, batch: Any) -> Any:
        # Its own containers, because a function that pops the labels must find them there again in a retry.
        return self.function(map_leaves(lambda leaf: leaf, batch), *self.args, **self.kwargs)


@dataclass
class Attempt:
    call: Call
    pieces: list[Piece]
    memory: DeviceMemory
    ranks: OneRank
    is_first: bool = False
    is_memory_tight: bool = False
    is_trial: bool = False  # only measured, and then undone


class Work(ABC):
    # Whether a failure undoes every piece. If not, each piece stands once it has run.
    is_atomic = True
    runs_backward = True
    accumulates = False

    @abstractmethod
    def run(self, attempt: Attempt) -> Any:
        """Everything that can be redone."""

    def finish(self) -> None:  # noqa: B027
        """What cannot be redone, once every rank's attempt has passed."""

    def finish_trial(self) -> None:  # noqa: B027
        """`finish` for a trial of the search, which restores the weights and wants the error as it was raised."""

    def other_leaves(self, call: Call, batch: Any, ranks: OneRank) -> list[Tensor]:
        """Tensors outside the model that `run` gives a gradient."""
        return []

    def doubt(self, error: InvalidArgumentError) -> None:
        """The first batch shows that splitting one would fail or be wrong."""
        raise error

    def on_first_split(self, batch: Any) -> None:  # noqa: B027
        """Say what splitting means for this kind of work."""


class InferWork(Work):
    runs_backward = False

    def run(self, attempt: Attempt) -> Any:
        with torch.no_grad():
            return self.run_pieces(attempt)

    def run_pieces(self, attempt: Attempt) -> Any:
        outputs = [attempt.call(piece.batch) for piece in attempt.pieces]
        return outputs[0] if len(outputs) == 1 else joined(outputs, attempt.pieces)


def joined(outputs: list[Any], pieces: list[Piece], shares: list[float] | None = None) -> Any:
    real = [index for index, piece in enumerate(pieces) if not piece.is_padding]
    return join([outputs[i] for i in real], [pieces[i].rows for i in real], shares and [shares[i] for i in real])


def detached(output: Any) -> Any:
    if type(output) is Tensor:
        return output.detach()
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, output)
