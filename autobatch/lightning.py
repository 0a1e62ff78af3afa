"""The callback for `lightning.pytorch`."""

from lightning.pytorch import Callback

from autobatch.trainer.callback import AutoBatchHooks

__all__ = ["AutoBatch"]


class AutoBatch(AutoBatchHooks, Callback):
    __doc__ = AutoBatchHooks.__doc__
