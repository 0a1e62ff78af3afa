"""The callback for `pytorch_lightning`."""

from pytorch_lightning import Callback

from autobatch.integrations.lightning.callback import AutoBatchHooks

__all__ = ["AutoBatch"]


class AutoBatch(AutoBatchHooks, Callback):
    __doc__ = AutoBatchHooks.__doc__
