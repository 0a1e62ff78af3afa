"""Which trainers can be guarded."""

from __future__ import annotations

import operator
from typing import Any

from autobatch.errors import InvalidArgumentError, UnsupportedError

_NAMES = (
    "_prepare_inputs _inner_training_loop _train_batch_size _save_checkpoint _get_output_dir model_wrapped "
    "get_batch_samples training_step prediction_step evaluation_loop callback_handler.on_train_begin "
    "get_train_dataloader create_scheduler _set_signature_columns_if_needed"
)


def check_supported(trainer: Any) -> None:
    if not any(base.__module__ == "transformers.trainer" for base in type(trainer).__mro__):
        raise InvalidArgumentError(f"attach needs a transformers.Trainer, not {type(trainer).__name__}.")
    for name in _NAMES.split():
        try:
            operator.attrgetter(name)(trainer)
        except AttributeError:
            raise UnsupportedError(
                f"attach relies on Trainer.{name}, a name that this version of Transformers has moved. Upgrade "
                "autobatch, or use a Transformers that it lists as tested."
            ) from None
    if trainer.args.auto_find_batch_size:
        raise InvalidArgumentError(
            "auto_find_batch_size=True restarts training with another batch size, which attach makes needless. "
            "Set it to False. To have a size found, pass find_batch_size=True to attach."
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    for feature, is_used, reason in (
        ("DeepSpeed", trainer.is_deepspeed_enabled, "its engine cannot be reset after a failed step. Use FSDP"),
        ("LOMO", "lomo" in str(trainer.args.optim).lower(), "it updates the weights during backward"),
        (
            "context or sequence parallelism",
            getattr(parallelism, "cp_enabled", False) or getattr(parallelism, "sp_enabled", False),
            "it sends tensors from rank to rank",
        ),
    ):
        if is_used:
            raise UnsupportedError(f"autobatch does not support {feature}, because {reason}.")
