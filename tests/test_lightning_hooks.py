"""Lightning's hooks around the backward pass, when a batch is split."""

import os
from contextlib import nullcontext
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from autobatch.lightning import AutoBatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, logged, weights
from tests.test_lightning import Module, Recorder, distributed, loader, trainer_with

pytestmark = pytest.mark.filterwarnings("ignore")


class Plain(Module):
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    @property
    def weight(self):
        return self.net[0].weight


class Clamping(Plain):
    def on_after_backward(self):
        self.log("norm", self.weight.grad.norm())
        self.weight.grad.clamp_(-0.01, 0.01)


class Slimming(Plain):
    def configure_callbacks(self):
        return pl.callbacks.LambdaCallback(on_after_backward=lambda *_: self.weight.grad.add_(self.weight.sign() / 100))


class Penalised(Plain):
    def backward(self, loss):
        (loss + self.weight.norm()).backward()


class Partial(Plain):
    def backward(self, loss):
        loss.backward(torch.tensor(3.0), inputs=[self.weight])


class Logging(Plain):
    def on_before_backward(self, loss):
        self.log("scaled loss", loss)


class Rooted(Plain):
    def backward(self, loss):
        loss.sqrt().backward()


class ClampingInside(Plain):
    def backward(self, loss):
        loss.backward()
        self.weight.grad.clamp_(-0.01, 0.01)


class Decaying(Plain):
    def configure_callbacks(self):
        def decay(*_):
            if self.weight.grad is not None:
                self.weight.grad.mul_(0.5)

        return pl.callbacks.LambdaCallback(on_before_backward=decay)


ACCUMULATED = (Clamping, Slimming, Penalised, Partial, Logging)


@pytest.mark.parametrize(("accumulated", "has_scaler"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("kind", [*ACCUMULATED, Rooted, ClampingInside, Decaying])
def test_the_update_and_the_logs_are_the_whole_batchs(kind, accumulated, has_scaler):
    results = []
    for callbacks in ([], [AutoBatch(keep_batch_size=True, exact=True)]):
        module, recorder = kind(), Recorder()
        plugins = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0)) if has_scaler else None
        options = {"accumulate_grad_batches": accumulated, "plugins": plugins, "log_every_n_steps": 1, "max_epochs": 1}
        with inject_oom(module.net[0], above=4) if callbacks else nullcontext() as fault, logged() as log:
            trainer_with(*callbacks, logger=recorder, **options).fit(module, loader(12))
        results.append((weights(module), [row for row in recorder.rows if "autobatch/recoveries" not in row]))
    assert fault.fired
    assert any("the strategy chunk" in line for line in log) == (kind not in ACCUMULATED)
    assert_within_rounding(results[1][0], results[0][0], share := 5e-3 if has_scaler else 1e-5)
    torch.testing.assert_close(results[1][1], results[0][1], rtol=share, atol=share)


class Skipping(Plain):
    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1], reduction="sum")
        return None if batch_idx % 2 == self.skipped else loss


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_split_step_that_skips_some_batches(skipped):
    results = []
    for callbacks in ([], [AutoBatch(keep_batch_size=True, exact=True)]):
        module = Skipping()
        module.skipped = skipped
        with inject_oom(module.net[0], above=4) if callbacks else nullcontext() as fault:
            trainer_with(*callbacks, max_epochs=1).fit(module, loader(12))
        results.append(weights(module))
    assert fault.fired
    assert_within_rounding(*results)


class Halving(Plain):
    def backward(self, loss):
        (loss / 2).backward()

    def on_after_backward(self):
        for each in self.trainer.model.parameters():
            if each.grad is not None:
                each.grad.clamp_(-0.01, 0.01)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "fsdp1"])
@mock.patch.dict(os.environ)
def test_one_rank_that_fails_alone(name):
    results = []
    for callbacks in ([], [AutoBatch(keep_batch_size=True, exact=True)]):
        trainer, module = distributed(name, *callbacks, max_epochs=1)[0], Halving()
        with inject_oom(module.net[0], above=3 if callbacks and dist.get_rank() else 99) as fault, logged() as log:
            trainer.fit(module, loader(8))
        results.append(weights(trainer.strategy.model))
    assert bool(fault.fired) == bool(dist.get_rank())
    assert not any("the strategy" in line or "no copy" in line for line in log)
    assert_within_rounding(*results)
