"""Each finder, as a function of a workload that gives a batch size."""

import logging
import tempfile
import warnings

import lightning
import toma
import torch
import torch_max_mem
from accelerate.utils import find_executable_batch_size
from lightning.pytorch.tuner import Tuner

import autobatch

for name in ("lightning.pytorch", "lightning.fabric", "torch_max_mem", "transformers"):
    logging.getLogger(name).setLevel(logging.ERROR)
warnings.simplefilter("ignore")


class Module(lightning.LightningModule):
    def __init__(self, work):
        super().__init__()
        self.model, self.work, self.batch_size = work.model, work, 2

    def training_step(self, batch):
        return self.work.loss(batch)

    def train_dataloader(self):
        return self.work.loader(self.batch_size)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _tuner(mode):
    def find(work, _):
        device = next(work.model.parameters()).device
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        with tempfile.TemporaryDirectory() as folder:
            trainer = lightning.Trainer(accelerator=device.type, devices=1, default_root_dir=folder, **quiet)
            try:
                return Tuner(trainer).scale_batch_size(Module(work), mode=mode, margin=0, max_val=len(work.dataset))
            finally:
                work.model.to(device).zero_grad()

    return find


def _descending(decorate):
    """These retry a function from a size that the user guesses. It runs two steps, so that AdamW's state counts."""

    def find(work, setting):
        def two_steps(batch_size):
            work.train(batch_size)
            return batch_size

        return decorate(two_steps, setting.guess)

    return find


def _autobatch(work, setting):
    return autobatch.find_batch_size(work.model, work.loader(), step=work.loss, memory_limit=setting.limit, headroom=0)


FINDERS = {
    "autobatch": _autobatch,
    "Lightning binsearch": _tuner("binsearch"),
    "Lightning power": _tuner("power"),
    "Accelerate": _descending(lambda run, guess: find_executable_batch_size(run, guess)()),
    "toma": _descending(lambda run, guess: toma.simple.batch(run, guess)),
    "torch-max-mem": _descending(
        lambda run, guess: torch_max_mem.maximize_memory_utilization("batch_size")(run)(batch_size=guess)
    ),
}
