"""`attach`, and the patches that it puts on a trainer."""

from __future__ import annotations

import copy
import functools
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, NoReturn

from autobatch.data.costliest import checked_lengths
from autobatch.errors import InvalidArgumentError
from autobatch.guard.policy import MicroBatchPolicy, Stats
from autobatch.integrations.transformers.guards import Guards
from autobatch.integrations.transformers.sizes import Stored, checked_loader, length_of, search_with, set_up_undone
from autobatch.integrations.transformers.support import check_supported
from autobatch.patching import patched, wrap
from autobatch.report import Report
from autobatch.settings import GuardSettings, SearchSettings
from autobatch.step.update import raise_if_interrupted
from autobatch.step.weights import Weight, check_weight

logger = logging.getLogger("autobatch")


def attach(
    trainer: Any,
    *,
    find_batch_size: bool = False,
    exact: bool = False,
    weight: Weight | None = None,
    micro_batch_size: int | None = None,
    min_micro_batch_size: int = 1,
    multiple_of: int = 1,
    memory_limit: float | str | None = None,
    effective_batch_size: int | None = None,
    headroom: float = 0.05,
    min_batch_size: int = 1,
    max_batch_size: int | None = None,
    objective: Literal["largest", "fastest"] = "largest",
    timing_seconds: float = 30,
    lengths: Sequence[int] | None = None,
    scan_seconds: float = 10,
    cache: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Attachment:
    """Make a `Trainer` survive running out of memory, with the same updates as it is configured to make.

    Args:
        find_batch_size: Also find the largest batch size that fits, and change the accumulation steps so that their
            product stays, or becomes `effective_batch_size`.
        exact, weight, micro_batch_size, min_micro_batch_size, multiple_of, memory_limit: As for `train_step`.

    The other keywords are those of `autobatch.tune`, and need `find_batch_size=True`.
    """
    arguments = dict(locals())
    check_supported(trainer)
    if "_autobatch" in vars(trainer):
        raise InvalidArgumentError("This trainer is attached already. Call detach() on the earlier handle first.")
    search, guard = SearchSettings.among(arguments), GuardSettings.among(arguments)
    unused = [name for name, value in search if value != SearchSettings.model_fields[name].default]
    if not find_batch_size and (unused := [name for name in unused if name not in GuardSettings.model_fields]):
        raise InvalidArgumentError(f"{unused[0]}= belongs to the search. Pass find_batch_size=True as well.")
    guards = Guards(trainer, guard, check_weight(weight))
    return Attachment(
        trainer, guards, search if find_batch_size else None, None if lengths is None else checked_lengths(lengths)
    )


class _Searched(Exception):
    """Ends the trainer's loop before its first step, so that it can begin again with the size found."""


class Attachment:
    """The handle that `attach` returns. Callbacks would not do: they see no batch, and cannot catch an error."""

    report: Report | None = None  # if a search has run

    def __init__(self, trainer: Any, guards: Guards, search: SearchSettings | None, lengths: list[int] | None) -> None:
        self._trainer, self._guards, self._search, self._lengths = trainer, guards, search, lengths
        self._sizes: tuple[int, int] | None = None  # the batch size and accumulation steps, if they were changed
        self._arguments: dict[str, int] = {}  # the same, as the trainer's arguments hold them
        self._is_updating = False
        self._patches, self._size_patches = ExitStack(), ExitStack()
        for owner, name, wrapper in (
            (trainer, "training_step", guards.training_step),
            (trainer, "prediction_step", guards.prediction_step),
            (trainer, "train", self._from_own_sizes),
            (trainer, "_inner_training_loop", self._train),
            (trainer, "evaluation_loop", self._evaluate),
            (trainer, "log", self._log),
            (trainer, "_save_checkpoint", self._save),
            (trainer.callback_handler, "on_pre_optimizer_step", functools.partial(self._note_update, True)),
            (trainer.callback_handler, "on_optimizer_step", functools.partial(self._note_update, False)),
        ):
            wrap(self._patches, owner, name, wrapper)
        self._patches.enter_context(patched(trainer, "_autobatch", True))

    @property
    def batch_size(self) -> int:
        """The size of each rank's batches."""
        return int(self._trainer._train_batch_size)

    @property
    def stats(self) -> Stats:
        """The training steps' counts, as for a decorated step."""
        return copy.copy(self._guards.policies["train"].stats)

    def detach(self) -> None:
        """Put the trainer back as it was, with its own batch size and accumulation steps."""
        self._put_sizes_back()
        self._patches.close()

    def _put_sizes_back(self) -> None:
        """Those that the user has set since stay."""
        args = self._trainer.args
        own = {name: getattr(args, name) for name, value in self._arguments.items() if getattr(args, name) != value}
        self._size_patches.close()
        vars(args).update(own)
        self._sizes, self._arguments = None, {}

    def _from_own_sizes(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A later run, such as a trial of a hyperparameter search, may set one size and count on the other."""
        self._put_sizes_back()
        return train(*args, **kwargs)

    def _train(self, loop: Callable[..., Any], batch_size: int | None = None, **kwargs: Any) -> Any:
        if checkpoint := kwargs.get("resume_from_checkpoint"):
            self._resume(checkpoint)
        elif self._search is not None:
            self._search_in(functools.partial(loop, batch_size, **kwargs))
        self._guards.forget()
        try:
            return loop(self.batch_size, **kwargs)
        except Exception as error:
            if self._is_updating:
                raise_if_interrupted(error, [self._trainer.optimizer])
            raise
        finally:
            self._is_updating = False
            self._guards.forget()

    def _search_in(self, loop: Callable[[], Any]) -> None:
        trainer, old_size = self._trainer, self.batch_size
        with (
            suppress(_Searched),
            set_up_undone(trainer),
            patched(trainer.callback_handler, "on_train_begin", self._find_size),
        ):
            loop()
        if self.batch_size != old_size:
            old_length = length_of(trainer.callback_handler.train_dataloader)
            checked = functools.partial(checked_loader, trainer, old_length)
            wrap(self._size_patches, trainer, "get_train_dataloader", checked)

    def _find_size(self, *_: object) -> NoReturn:
        """Only inside its loop has the trainer wrapped the model, turned checkpointing on and made the optimizer."""
        if self._search is not None:
            self._guards.forget()
            self.report = search_with(self._trainer, self._search, self._lengths)
            self._use(self.report.batch_size, self.report.accumulation_steps)
        raise _Searched

    def _use(self, batch_size: int, accumulation_steps: int) -> None:
        trainer, args = self._trainer, self._trainer.args
        text = "Batch size %d with %d accumulation step(s), in place of %d with %d."
        logger.warning(text, batch_size, accumulation_steps, self.batch_size, args.gradient_accumulation_steps)
        self._sizes = batch_size, accumulation_steps
        self._arguments = {
            "per_device_train_batch_size": max(batch_size // max(args.n_gpu, 1), 1),
            "gradient_accumulation_steps": accumulation_steps,
        }
        self._size_patches.enter_context(patched(trainer, "_train_batch_size", batch_size))
        for name, value in self._arguments.items():
            self._size_patches.enter_context(patched(args, name, value))

    def _resume(self, checkpoint: str) -> None:
        """The sizes stay those of the checkpoint, because the place in the data follows from them."""
        if (stored := Stored.read(checkpoint)) is None:
            return
        if stored.batch_size and stored.accumulation_steps:
            self._use(stored.batch_size, stored.accumulation_steps)
        for name, state in stored.guards.items():
            self._guards.policies.setdefault(name, MicroBatchPolicy()).load_state_dict(state)

    def _save(self, save: Callable[..., Any], model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, (batch_size, steps) = self._trainer, self._sizes or (None, None)
        if trainer.args.should_save:  # first, so that it is there when the trainer uploads the folder
            guards = {name: policy.state_dict() for name, policy in self._guards.policies.items()}
            stored = Stored(format_version=1, batch_size=batch_size, accumulation_steps=steps, guards=guards)
            stored.write(Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}"))
        return save(model, trial, *args, **kwargs)

    def _evaluate(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Each batch's logits go to the host at once, or they would pile up on the device."""
        options = self._trainer.args
        with patched(options, "eval_accumulation_steps", options.eval_accumulation_steps or 1):
            return loop(*args, **kwargs)

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update(self._guards.policies["train"].metrics(self.batch_size))
        return log(logs, *args, **kwargs)

    def _note_update(self, is_beginning: bool, event: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_updating = False
        if not is_beginning:
            self._guards.update_made()
        control = event(*args, **kwargs)
        self._is_updating = is_beginning
        return control
