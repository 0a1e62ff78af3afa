"""Finding a stage's batch size, and giving it to all that depends on it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from autobatch.data.loaders import Proportions
from autobatch.integrations.lightning.counts import accumulation_for, set_up_with_valid_counts
from autobatch.integrations.lightning.first_setup import FirstSetup
from autobatch.integrations.lightning.internals import lightning_module_named
from autobatch.integrations.lightning.loaders import (
    attribute_of,
    attributes_set,
    drop_loaders,
    drops_samples,
    loaders_among,
    resized,
    set_attributes,
    stated_sizes,
)
from autobatch.integrations.lightning.options import Options
from autobatch.integrations.lightning.trials import search_stage
from autobatch.patching import patched, wrap
from autobatch.report import Report
from autobatch.state.reachable import objects_near

logger = logging.getLogger("autobatch")


class Sizer:
    """The patches through which one stage gets its size, between wrapping the model and making the schedule."""

    def __init__(self, options: Options, trainer: Any, stage: str, patches: ExitStack) -> None:
        self._options, self._trainer, self._stage, self._patches = options, trainer, stage, patches
        self._loop = getattr(trainer, f"{stage}_loop")
        self.batch_size: int | None = None
        self.has_size, self._drops_samples = options.sizing.keep_batch_size, False
        self._own_size: int | None = None  # of the loader as the user made it
        self._proportions: Proportions | None = None
        self._requested: object = None  # the sizes that the user's loaders had when they were last resized
        self._first = FirstSetup(trainer)
        patches.callback(self._first.forget)
        self._was_read_early = False  # by a `setup` hook, which runs before the size is known
        wrap(patches, trainer.strategy, "setup", self._set_up_strategy)
        wrap(patches, trainer.strategy, "setup_optimizers", self._set_up_optimizers)
        wrap(patches, trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)
        wrap(patches, self._loop._data_source, "dataloader", self._loaders)
        wrap(patches, self._loop, "setup_data", self._set_up_data)
        if stage == "fit":
            wrap(patches, self._loop.epoch_loop.val_loop._data_source, "dataloader", self._with_own_size)

    def _set_up_strategy(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        self._was_read_early = self._proportions is not None
        if not self.has_size and (known := self._options.known_batch_size(self._stage)) is not None:
            self._start_over()
            self._use(known)
        set_up(trainer)
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._find_size()

    def _restore(self, restore: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """FSDP reads the checkpoint, and so the size, only once the optimizers are made."""
        restore(*args, **kwargs)
        trainer = self._trainer
        if not (trainer.strategy.restore_checkpoint_after_setup and self._find_size()):
            return
        if self._stage == "fit":
            restore(*args, **kwargs)  # into the new optimizers
        if trainer.enable_autolog_hparams:  # they were logged with the old size
            lightning_module_named(trainer, "loggers.utilities")._log_hyperparams(trainer)

    def _set_up_optimizers(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        if not self.has_size:
            self._first.save()
        with self._own_calls_resized():
            set_up(trainer)

    @contextmanager
    def _own_calls_resized(self) -> Iterator[None]:
        """A schedule's length is often worked out from `len(self.train_dataloader())`."""
        source = self._loop._data_source
        if self.batch_size is None or not source.is_module():
            yield
            return
        request = getattr(source.instance, source.name)

        # A plain function, which a copy of the module shares rather than take the Trainer along.
        def own_call(*args: Any, **kwargs: Any) -> Any:
            return request(*args, **kwargs) if args or kwargs else self._loaders(request)

        # The source calls that method too, so it must not resize a second time.
        with (
            patched(source.instance, source.name, own_call),
            patched(source, "dataloader", source.dataloader.__wrapped__),
        ):
            yield

    def _loaders(self, request: Callable[[], Any]) -> Any:
        loaders = self._with_own_size(request) if self.batch_size is None else request()
        if self._proportions is None:
            self._proportions = self._proportions_of(loaders, request)
        if not self.has_size:
            self._first.save_generators(objects_near([loaders]))
            self._drops_samples = drops_samples(loaders)
        if self.batch_size is None:
            return loaders
        self._warn_of_new_sizes(stated_sizes(loaders))
        return resized(self._trainer, loaders, self.batch_size, self._proportions)

    def _warn_of_new_sizes(self, requested: object) -> None:
        if self._requested not in (None, requested):
            self._say(
                f"The loader was made again with another batch size, but AutoBatch keeps it at {self.batch_size}. "
                "For sizes of your own, pass keep_batch_size=True."
            )
        self._requested = requested

    def _proportions_of(self, loaders: Any, request: Callable[[], Any]) -> Proportions:
        """Training takes a batch from each loader at once, and the ratio of their sizes is part of the method."""
        own = self._options.own_attribute
        if own and self.batch_size and self._stage == "fit" and len(loaders_among(loaders)) > 1:
            (extra := FirstSetup(self._trainer)).save()
            loaders = self._with_own_size(request)
            extra.undo()
        proportions = Proportions(
            stated_sizes(loaders), own or attribute_of(self._trainer, self._options.sizing.batch_arg_name)
        )
        self._own_size = own or proportions.reference
        return proportions if self._stage == "fit" else Proportions({})

    def _with_own_size(self, request: Callable[[], Any]) -> Any:
        """For loaders that are not to be resized, the attribute is as the user set it."""
        with attributes_set(self._trainer, self._options.sizing.batch_arg_name, self._options.own_attribute):
            return request()

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        if self.batch_size is None:
            set_up()
        else:
            growth = self.batch_size / (self._own_size or self.batch_size)
            set_up_with_valid_counts(set_up, self._trainer, self._stage, growth, self._patches)

    def _find_size(self) -> bool:
        """Find the size if need be, then set up again all that was made from the old one."""
        if self.has_size:
            return False
        trainer, loop = self._trainer, self._loop
        batch_size, report = self._options.known_batch_size(self._stage), None
        if batch_size is None and self._stage == "fit" and trainer.ckpt_path is not None:
            self._say("The checkpoint holds no batch size, so the loader's is kept, and with it the schedule.")
            self.has_size = True
            self._first.forget()
            return False
        if batch_size is None:
            self._first.save()
            loop.setup_data()
            if self._stage != "fit" and self._drops_samples:
                self._say("The loader has drop_last=True, so its size is kept: another would leave out other samples.")
            else:
                report = search_stage(trainer, self._stage, self._options, self._proportions or Proportions({}))
            batch_size = report.batch_size if report else None
        self._start_over()
        self.has_size = True
        if batch_size is not None:
            self._use(batch_size, report)
        if self._stage == "fit":
            trainer.strategy.setup_optimizers(trainer)
            trainer.strategy.setup_precision_plugin()
        return True

    def _start_over(self) -> None:
        """Undo what was set up with the old size, so that the run equals one that was given the new one by hand."""
        drop_loaders(self._loop)
        self._first.undo()

    def _use(self, batch_size: int, report: Report | None = None) -> None:
        self.batch_size, self.has_size = batch_size, True
        self._options.keep(self._stage, batch_size, report)
        trainer, options, name = self._trainer, self._options, self._options.sizing.batch_arg_name
        if options.leading_stage == self._stage:
            options.own_attribute = options.own_attribute or attribute_of(trainer, name)
            set_attributes(trainer, name, batch_size)
        if self._stage != "fit":
            self._say(f"The batch size for {self._stage} is {batch_size}.")
            return
        if self._was_read_early and batch_size != self._own_size:
            self._say(
                f"A setup hook read the training data's length, as estimated_stepping_batches does, at the old batch "
                f"size of {self._own_size}. A schedule that is made from it does not suit {batch_size}: read it in "
                "configure_optimizers instead."
            )
        ranks, steps = self._data_parallel_size(), trainer.accumulate_grad_batches
        if (effective := options.search.effective_batch_size) is not None:
            self._patches.enter_context(
                patched(trainer, "accumulate_grad_batches", accumulation_for(effective, batch_size, ranks))
            )
            if trainer.accumulate_grad_batches > 1 and not trainer.lightning_module.automatic_optimization:
                self._say(
                    f"With manual optimization Lightning accumulates nothing. For effective_batch_size={effective}, "
                    "your training_step must update only every self.trainer.accumulate_grad_batches batches."
                )
        own = self._own_size or options.own_attribute
        was, was_effective = (f" (was {own})", f" (was {own * steps * ranks})") if isinstance(own, int) else ("", "")
        effective = batch_size * trainer.accumulate_grad_batches * ranks
        self._say(f"The batch size is {batch_size}{was}, and the effective batch size {effective}{was_effective}.")

    def _data_parallel_size(self) -> int:
        return int((getattr(self._trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", 1))

    def _say(self, text: str) -> None:
        """As a warning, which shows without any set-up of logging."""
        if self._trainer.is_global_zero:
            logger.warning(text)
