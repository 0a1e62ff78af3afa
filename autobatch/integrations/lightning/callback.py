"""The callback's arguments and hooks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

from autobatch.data.costliest import checked_lengths
from autobatch.data.micro_batches import Split, Splitter
from autobatch.errors import InvalidArgumentError
from autobatch.integrations.lightning.options import Options, Sizing
from autobatch.integrations.lightning.run import Run
from autobatch.integrations.lightning.spawn import send_to_parent
from autobatch.report import Report
from autobatch.settings import GuardSettings, SearchSettings
from autobatch.step.weights import Weight, check_weight


class AutoBatchHooks:
    """Finds the batch size, uses it, and retries any step that runs out of memory in micro-batches.

    Args:
        keep_batch_size: Leave the loaders as they are, and only guard the steps.
        batch_size: Use this size instead of searching, or of the one in a checkpoint.
        batch_arg_name: The attribute or hyperparameter to update, where the module or data module has it.
        weight, split, min_micro_batch_size, on_unfit, exact, micro_batch_size: As for `autobatch.train_step`.
        effective_batch_size: The samples in one update, over all ranks. `accumulate_grad_batches` is set to give it.

    The other keywords are those of `autobatch.tune`. `lengths` is for the training data.
    """

    def __init__(
        self,
        *,
        keep_batch_size: bool = False,
        batch_size: int | None = None,
        batch_arg_name: str = "batch_size",
        weight: Weight | None = None,
        split: Split | None = None,
        min_micro_batch_size: int = 1,
        on_unfit: Literal["raise", "skip"] = "raise",
        lengths: Sequence[int] | None = None,
        exact: bool = False,
        micro_batch_size: int | None = None,
        effective_batch_size: int | None = None,
        memory_limit: int | float | str | None = None,
        headroom: float = 0.05,
        start: int | None = None,
        min_batch_size: int = 1,
        max_batch_size: int | None = None,
        multiple_of: int = 1,
        objective: Literal["largest", "fastest"] = "largest",
        timing_seconds: float = 30,
        scan_seconds: float = 10,
        try_remedies: bool = False,
        cache: str | Path | None = None,
        progress: bool | None = None,
        **unknown: NoReturn,
    ) -> None:
        sizing, settings = Sizing.among(locals()), SearchSettings.among(locals())
        if keep_batch_size and batch_size is not None:
            raise InvalidArgumentError("Pass keep_batch_size=True or batch_size=, not both.")
        if keep_batch_size and effective_batch_size is not None:
            raise InvalidArgumentError("With keep_batch_size=True, set the Trainer's accumulate_grad_batches yourself.")
        for name in unknown:
            raise InvalidArgumentError(f"AutoBatch takes no {name}=. Its keywords are in help(AutoBatch).")
        limit = settings.memory_limit if keep_batch_size or batch_size else None  # no search holds these to it
        guard = GuardSettings.checked(
            min_micro_batch_size=min_micro_batch_size,
            on_unfit=on_unfit,
            memory_limit=limit,
            exact=exact,
            micro_batch_size=micro_batch_size,
            multiple_of=settings.multiple_of,
        )
        lengths = None if lengths is None else checked_lengths(lengths)
        self._options = Options(sizing, settings, guard, check_weight(weight), Splitter(split).split, lengths)
        self._logged: tuple[int | None, int] | None = None
        self._run: Run | None = None

    @property
    def batch_size(self) -> int | None:
        """The size given to training or, before any `fit`, to the last stage that ran."""
        return self._options.found.get(self._options.leading_stage, (None, None))[0]

    @property
    def report(self) -> Report | None:
        """The evidence for `batch_size`, if it came from a search."""
        return self._options.found.get(self._options.leading_stage, (None, None))[1]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._unpatch()
        self._options.restored_batch_size = None
        self._run = Run(self._options, trainer, getattr(stage, "value", stage))
        send_to_parent(trainer, self._options)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._unpatch()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._unpatch()

    def _unpatch(self) -> None:
        if self._run is not None:
            self._run.patches.close()
            self._run = None

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        policy, step = self._options.policy("fit"), trainer.fit_loop.epoch_loop._batches_that_stepped
        now = policy.micro_batch_size, policy.stats.recoveries
        is_due = trainer.log_every_n_steps and (step + 1) % trainer.log_every_n_steps == 0
        if is_due or now != self._logged:
            self._logged = now
            for logger in trainer.loggers:
                logger.log_metrics(policy.metrics(self.batch_size), step=step)

    def state_dict(self) -> dict[str, Any]:
        return self._options.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._options.load_state_dict(state_dict)
