"""Finding a trainer's batch size with its real step, and keeping it in checkpoints."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from autobatch.data.loaders import is_prepared
from autobatch.data.micro_batches import Batch
from autobatch.distributed.model import WrappedModel
from autobatch.errors import InvalidArgumentError
from autobatch.integrations.transformers.steps import overridden_steps, state_of
from autobatch.patching import patched, wrap
from autobatch.report import Report
from autobatch.search.datasets import saved_data
from autobatch.search.stages import search
from autobatch.settings import SearchSettings, read_stored
from autobatch.state.containers import refill
from autobatch.state.optimizers import as_optimizers
from autobatch.state.rng import RandomGenerators
from autobatch.step.undecorated import UndecoratedStep

_FILE_NAME = "autobatch.json"


class Stored(BaseModel):
    """What is added to each of the trainer's checkpoints. The sizes are there only if they were found."""

    format_version: Literal[1]
    batch_size: int | None
    accumulation_steps: int | None
    guards: dict[str, dict[str, Any]]

    def write(self, checkpoint: Path) -> None:
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / _FILE_NAME).write_text(json.dumps(self.model_dump()), encoding="utf-8")

    @classmethod
    def read(cls, checkpoint: str) -> Stored | None:
        if not (path := Path(checkpoint, _FILE_NAME)).exists():
            return None
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise InvalidArgumentError(
                f"{path} is damaged: {error}. Delete it, and set the batch size by hand."
            ) from None
        return read_stored(cls, content, f"autobatch's entry in {checkpoint}")


class _Update(UndecoratedStep):
    """All that the trainer does with one batch, from counting its labels to the update."""

    def __init__(self, trainer: Any) -> None:
        model, optimizers = WrappedModel(trainer.model_wrapped), as_optimizers(trainer.optimizer)
        super().__init__(model, self._update, optimizers=optimizers, is_training=True)
        self.owner = self._trainer = trainer
        self.is_in_users_loop = False

    def roots(self) -> list[object]:
        return [*state_of(self._trainer), *overridden_steps(self._trainer), *self.optimizers]

    def functions(self) -> list[object]:
        return [*super().functions(), *overridden_steps(self._trainer), self._trainer.compute_loss_func]

    def run_trial(self, batch: Batch) -> None:
        self._update(batch.data)

    def _update(self, batch: Any) -> None:
        trainer, model = self._trainer, self.model.module
        _, items = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
        with patched(trainer, "current_gradient_accumulation_steps", 1):
            for _ in range(self.batches_per_update):
                trainer.training_step(model, batch, items)
        if trainer.args.max_grad_norm:
            trainer.accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        model.zero_grad()


@contextmanager
def set_up_undone(trainer: Any) -> Iterator[None]:
    """The loader and the schedule are made again for the size found, so making them must leave nothing behind."""

    def undone(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        undo.callback(RandomGenerators([]).save())
        if trainer.optimizer is not None:
            undo.callback(_put_rates_back, trainer, list(map(dict, trainer.optimizer.param_groups)))
        with saved_data([trainer.train_dataset], state_of(trainer)).undone_at_close_of(undo):
            return make(*args, **kwargs)

    trainer._set_signature_columns_if_needed()  # first, so that they stay: FSDP's wrapper will hide the signature
    with ExitStack() as patches, ExitStack() as undo:
        for name in ("get_train_dataloader", "create_scheduler"):
            wrap(patches, trainer, name, undone)
        yield


def _put_rates_back(trainer: Any, saved_groups: list[dict[str, Any]]) -> None:
    """By position, since Accelerate's `prepare` gives the optimizer new groups, and under FSDP new weights."""
    for group, saved in zip(trainer.optimizer.param_groups, saved_groups, strict=False):
        refill(group, {**saved, "params": group["params"]})


def checked_loader(trainer: Any, old_length: int | None, make: Callable[[], Any]) -> Any:
    """With the new accumulation steps and the old batches, each update would get another number of samples."""
    sizes = _sizes_of(loader := make())
    if not (trainer._train_batch_size in sizes if sizes else length_of(loader) != old_length):
        raise _own_batches(trainer)
    return loader


def length_of(loader: Any) -> int | None:
    with suppress(TypeError):  # a stream has none
        return len(loader)
    return None


def _sizes_of(loader: Any) -> list[int]:
    plain = loader.base_dataloader if is_prepared(loader) else loader
    holders = (plain, getattr(plain.batch_sampler, "batch_sampler", plain.batch_sampler))
    return [size for each in holders if (size := getattr(each, "batch_size", None))]


def _own_batches(trainer: Any) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{type(trainer).__name__} forms its batches in a way of its own, so their size cannot be traded for "
        "accumulation steps. Leave out find_batch_size=True: its steps are guarded all the same."
    )


def search_with(trainer: Any, settings: SearchSettings, lengths: list[int] | None) -> Report:
    """To be called once the trainer has wrapped its model and made its optimizer."""
    loader, args = trainer.callback_handler.train_dataloader, trainer.args
    sizes = _sizes_of(loader)
    if (sizes and trainer._train_batch_size not in sizes) or hasattr(args, "steps_per_generation"):
        raise _own_batches(trainer)
    step = _Update(trainer)
    if settings.effective_batch_size is None:
        effective = trainer._train_batch_size * args.gradient_accumulation_steps * step.model.data_parallel_size()
        settings = settings.model_copy(update={"effective_batch_size": effective})
    trainer.accelerator.gradient_state._set_sync_gradients(True)
    return search(step, loader, settings, lengths)
