"""The callback for `lightning.pytorch`."""

from lightning.pytorch import Callback

from autobatch.integrations.lightning.callback import AutoBatchHooks

__all__ = ["AutoBatch"]


class AutoBatch(AutoBatchHooks, Callback):
    __doc__ = AutoBatchHooks.__doc__
