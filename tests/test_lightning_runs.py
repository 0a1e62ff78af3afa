"""A run that works without the callback works with it."""

import inspect
import subprocess
import sys
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from autobatch.lightning import AutoBatch
from tests.checks import assert_identical, assert_within_rounding, logged, oom, weights
from tests.rigs.pool import ROOT
from tests.test_lightning import Module, data, trainer_with

pytestmark = pytest.mark.filterwarnings("ignore")


class ReadsItsSize(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.batch_size, self.net, self.evaluated = 4, nn.Linear(5, 3), 0

    def train_dataloader(self):
        return DataLoader(data(), self.batch_size, drop_last=True)

    def val_dataloader(self):
        return DataLoader(data(12), self.batch_size, drop_last=True)

    test_dataloader = val_dataloader

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0].view(self.batch_size, 5)), batch[1])

    def validation_step(self, batch):
        self.evaluated += len(self.net(batch[0].view(self.batch_size, 5)))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_steps_see_their_own_size_and_evaluation_loses_no_samples():
    trainer, module = trainer_with(AutoBatch(max_batch_size=16), max_epochs=1, num_sanity_val_steps=0), ReadsItsSize()
    trainer.fit(module)
    assert (module.batch_size, trainer.global_step, module.evaluated) == (16, 3, 12)
    trainer.test(module, verbose=False)
    assert (module.batch_size, module.evaluated) == (16, 24)


def test_validation_that_is_switched_off():
    trainer, module = trainer_with(AutoBatch()), Module(limit=12)
    module.validation_step = None
    trainer.fit(module, DataLoader(data()))
    assert trainer.global_step == 8


@pytest.mark.parametrize(("name", "value", "used"), [("val_check_interval", 8, 2), ("limit_train_batches", 0.2, 1)])
def test_a_count_of_batches_that_becomes_invalid(name, value, used):
    trainer = trainer_with(AutoBatch(), **{name: value})
    with logged() as log:
        trainer.fit(Module(limit=12), DataLoader(data(), 3), DataLoader(data(8), 4))
    assert any(f"{name}={value}, so it is {used}" in each for each in log)
    assert "validation loss" in trainer.callback_metrics
    assert getattr(trainer, name) == value


def test_resuming_a_checkpoint_made_without_the_callback_keeps_the_size(tmp_path):
    (first := trainer_with(max_epochs=1)).fit(Module(), DataLoader(data(), 4))
    first.save_checkpoint(tmp_path / "plain.ckpt")
    modules = Module(), Module()
    for module, callbacks in zip(modules, ([], [AutoBatch()]), strict=True):
        trainer_with(*callbacks).fit(module, DataLoader(data(), 4), ckpt_path=tmp_path / "plain.ckpt")
    assert_identical(*map(weights, modules))


def test_the_effective_batch_size_is_kept_and_logged():
    trainer_with().fit(plain := Module(), DataLoader(data(), 24))
    with logged() as log:
        trainer_with(callback := AutoBatch(effective_batch_size=24)).fit(
            module := Module(limit=11), DataLoader(data(), 2)
        )
    assert (callback.batch_size, callback.report.accumulation_steps) == (8, 3)
    assert "The batch size is 8 (was 2), and the effective batch size 24 (was 2)." in log
    assert_within_rounding(weights(module), weights(plain))


def test_running_out_in_on_after_batch_transfer():
    class Augments(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if self.limit is not None and len(batch[0]) > self.limit:
                failures.append(len(batch[0]))
                raise oom()
            return [batch[0].sin(), batch[1]]

    failures = []
    trainer_with().fit(plain := Augments(), DataLoader(data(), 16))
    trainer_with(AutoBatch(keep_batch_size=True)).fit(guarded := Augments(limit=5), DataLoader(data(), 16))
    assert failures
    assert_within_rounding(weights(guarded), weights(plain))


def test_every_keyword_can_come_from_a_yaml_file(tmp_path):
    given = (
        "batch_arg_name: rows, weight: rows, min_micro_batch_size: 2, on_unfit: skip, lengths: [1, 2], exact: true, "
    )
    given += (
        "micro_batch_size: 2, effective_batch_size: 8, memory_limit: 1GiB, headroom: 0.1, start: 8, batch_size: 4, "
    )
    given += (
        "min_batch_size: 2, max_batch_size: 8, multiple_of: 2, objective: fastest, timing_seconds: 1, progress: false, "
    )
    given += "scan_seconds: 1, try_remedies: true, cache: sizes.json, keep_batch_size: false, split: torch.split"
    assert all(f"{name}: " in given for name in inspect.signature(AutoBatch).parameters if name != "unknown")
    path = tmp_path / "config.yaml"
    path.write_text(f"trainer: {{callbacks: [{{class_path: autobatch.lightning.AutoBatch, init_args: {{{given}}}}}]}}")
    with mock.patch.object(sys, "argv", ["train"]):
        cli = LightningCLI(ReadsItsSize, args=["--config", str(path)], run=False, seed_everything_default=False)
    (options,) = [each._options for each in cli.trainer.callbacks if isinstance(each, AutoBatch)]
    assert (options.search.limit_bytes(None), options.guard.exact, options.split) == (2**30, True, torch.split)


SPAWNS = """
from torch.utils.data import DataLoader
from autobatch.lightning import AutoBatch
from tests.test_lightning import Module, data, trainer_with

if __name__ == "__main__":
    trainer_with(callback := AutoBatch(), strategy="ddp_spawn", devices=2).fit(Module(limit=7), DataLoader(data()))
    print(callback.batch_size, callback.report.batch_size)
"""


@pytest.mark.slow
def test_after_ddp_spawn_the_parent_has_the_size_and_the_report(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "spawns.py").write_text(SPAWNS)
    finished = subprocess.run(
        [sys.executable, "spawns.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200, check=False
    )
    assert finished.stdout.split()[-2:] == ["7", "7"], finished.stderr
