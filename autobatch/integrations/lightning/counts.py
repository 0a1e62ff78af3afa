"""The Trainer's settings that are counted in batches, which another batch size can make invalid."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from autobatch.errors import InvalidArgumentError
from autobatch.integrations.lightning.loaders import drop_loaders
from autobatch.patching import patched

logger = logging.getLogger("autobatch")
_LIMITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def set_up_with_valid_counts(
    set_up: Callable[[], None], trainer: Any, stage: str, growth: float, patches: ExitStack
) -> None:
    """Set a stage's data up, changing only what Lightning refuses. The batch size is `growth` times what it was."""
    loop, limit = getattr(trainer, f"{stage}_loop"), f"limit_{_LIMITS[stage]}_batches"
    try:
        set_up()
        return
    except Exception as error:
        if stage == "fit" and "`val_check_interval` (" in str(error):
            name, value = (
                "val_check_interval",
                min(max(round(trainer.val_check_interval / growth), 1), loop.max_batches),
            )
        elif limit in str(error) and "< 1" in str(error):
            name, value = limit, 1
        else:
            raise
    text = "At the new batch size there are too few batches for %s=%s, so it is %d for this run."
    logger.warning(text, name, getattr(trainer, name), value)
    patches.enter_context(patched(trainer, name, value))
    drop_loaders(loop)
    set_up_with_valid_counts(set_up, trainer, stage, growth, patches)


def accumulation_for(effective_batch_size: int, batch_size: int, ranks: int) -> int:
    steps, remainder = divmod(effective_batch_size, batch_size * ranks)
    if remainder:
        raise InvalidArgumentError(
            f"effective_batch_size={effective_batch_size} is not a multiple of the batch size {batch_size}, which was "
            f"given or restored, times {ranks} rank(s). Pass a batch_size= that divides it."
        )
    return steps
