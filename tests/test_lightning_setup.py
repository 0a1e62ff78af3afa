"""What a module sets up from its batch size, and what runs twice because the size is found in between."""

import functools
import pickle
import threading

import lightning.pytorch as pl
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset

from autobatch.lightning import AutoBatch
from tests.checks import assert_identical, logged, oom
from tests.test_lightning import Module, data, loader, outcome, trainer_with

pytestmark = pytest.mark.filterwarnings("ignore")


class Plain(Module):
    """Its loader's size is in no attribute that the callback updates."""

    def __init__(self, rows):
        super().__init__(limit=12)
        self.rows, self.rate, self.dataset = rows, 0.05, data()

    def train_dataloader(self):
        return DataLoader(self.dataset, self.rows, shuffle=True)

    def training_step(self, batch):
        return F.cross_entropy(self.scores(batch[0]), batch[1])

    def total_steps(self):
        return self.trainer.estimated_stepping_batches

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.total_steps())
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class ScalesItsRate(Plain):
    def configure_optimizers(self):
        self.rate *= 2
        return super().configure_optimizers()


class ScalesItOnce(Plain):
    is_scaled = False

    def configure_optimizers(self):
        if not self.is_scaled:
            self.rate, self.is_scaled = self.rate * 2, True
        return super().configure_optimizers()


class ScalesAHyperparameter(Plain):
    def __init__(self, rows, rate=0.05):
        super().__init__(rows)
        self.save_hyperparameters()

    def configure_optimizers(self):
        self.hparams.rate *= 2
        self.rate = self.hparams.rate
        return super().configure_optimizers()


class KeepsItsOptimizer(Plain):
    def __init__(self, rows):
        super().__init__(rows)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

    def configure_optimizers(self):
        return [self.optimizer], [torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.2)]


class RegistersHooks(Plain):
    def configure_optimizers(self):
        self.net[0].register_forward_hook(lambda *arguments: arguments[-1] / 2)
        self.net[3].weight.register_hook(lambda gradient: gradient / 2)
        return super().configure_optimizers()


class CachesItsSteps(Plain):
    @functools.cached_property
    def steps(self):
        return self.trainer.estimated_stepping_batches

    def total_steps(self):
        return self.steps


class CountsItsLoader(Plain):
    def total_steps(self):
        return len(self.train_dataloader()) * self.trainer.max_epochs


class Curriculum(Dataset):
    def __init__(self):
        self.samples, self.level = data(), 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, target = self.samples[index]
        return inputs * self.level, target


class MovesACurriculumOn(Plain):
    def __init__(self, rows):
        super().__init__(rows)
        self.dataset = Subset(Curriculum(), list(range(48)))

    def on_train_epoch_start(self):
        subset = self.trainer.train_dataloader.dataset
        subset.dataset.level += 1
        subset.indices = [*subset.indices[1:], 0]


@pytest.mark.parametrize("options", [{}, {"batch_size": 12}], ids=["searched", "given"])
@pytest.mark.parametrize(
    "kind",
    [
        ScalesItsRate,
        ScalesItOnce,
        ScalesAHyperparameter,
        KeepsItsOptimizer,
        RegistersHooks,
        CachesItsSteps,
        CountsItsLoader,
        MovesACurriculumOn,
    ],
)
def test_the_run_equals_one_given_the_size_by_hand(kind, options):
    (by_hand := trainer_with()).fit(kind(12))
    (trainer := trainer_with(AutoBatch(**options))).fit(module := kind(2))
    assert_identical(outcome(trainer), outcome(by_hand))
    assert "train_dataloader" not in vars(module)


class ChangesItsDataModule(Plain):
    def on_train_start(self):
        self.trainer.datamodule.dataset.level += 1
        self.trainer.datamodule.rounds += 1

    def total_steps(self):
        return len(self.trainer.datamodule.train_dataloader()) * self.trainer.max_epochs


class Lessons(pl.LightningDataModule):
    def __init__(self, rows):
        super().__init__()
        self.rows, self.rounds, self.dataset = rows, 0, Curriculum()

    def train_dataloader(self):
        return DataLoader(self.dataset, self.rows)


def test_the_same_with_a_data_module():
    (by_hand := trainer_with()).fit(ChangesItsDataModule(None), Lessons(12))
    (trainer := trainer_with(AutoBatch())).fit(ChangesItsDataModule(None), lessons := Lessons(2))
    assert_identical(outcome(trainer), outcome(by_hand))
    assert lessons.rounds == 1


class Shards(pl.LightningDataModule):
    """Takes the next one for each epoch."""

    def __init__(self, rows):
        super().__init__()
        self.batch_size, self.shards = rows, [range(24), range(24, 48)]

    def train_dataloader(self):
        shard = Subset(data(), self.shards.pop(0))
        return [DataLoader(shard, self.batch_size), DataLoader(shard, self.batch_size, shuffle=True)]


class TwoLoaders(Plain):
    def training_step(self, batch):
        return super().training_step(batch[0]) + super().training_step(batch[1])


@pytest.mark.parametrize("options", [{}, {"batch_size": 12}])
def test_no_shard_is_skipped(options):
    reloading = functools.partial(trainer_with, reload_dataloaders_every_n_epochs=1)
    (by_hand := reloading()).fit(TwoLoaders(None), Shards(12))
    (trainer := reloading(AutoBatch(**options))).fit(TwoLoaders(None), Shards(2))
    assert_identical(outcome(trainer), outcome(by_hand))


@pytest.mark.parametrize("growth", [0, 2])
def test_a_size_that_the_user_changes_between_epochs_is_warned_of(growth):
    class Growing(Plain):
        def on_train_epoch_end(self):
            self.rows += growth

    with logged() as log:
        (trainer := trainer_with(AutoBatch(), reload_dataloaders_every_n_epochs=1)).fit(Growing(2))
    assert (any("keeps it at 12" in line for line in log), trainer.global_step) == (bool(growth), 8)


class CountsInSetup(Plain):
    def setup(self, stage):
        self.steps = self.trainer.estimated_stepping_batches


@pytest.mark.parametrize("options", [{}, {"batch_size": 12}])
@pytest.mark.parametrize(
    ("kind", "rows", "is_warned"), [(CountsInSetup, 2, True), (CountsInSetup, 12, False), (Plain, 2, False)]
)
def test_a_length_that_is_read_before_the_size_is_known_is_warned_of(kind, rows, is_warned, options):
    with logged() as log:
        (trainer := trainer_with(AutoBatch(**options))).fit(kind(rows))
    assert any("old batch size of" in line for line in log) == is_warned
    assert trainer.global_step == 8


class SemiSupervised(Module):
    def training_step(self, batch):
        labelled, unlabelled = batch["labelled"], batch["unlabelled"]
        self.rows_seen.append((len(labelled[0]), len(unlabelled[0])))
        if sum(self.rows_seen[-1]) > 20:
            raise oom()
        return F.cross_entropy(self.net(labelled[0]), labelled[1]) + self.net(unlabelled[0]).square().mean()


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}])
def test_loaders_keep_the_ratio_of_their_sizes(options):
    trainer = trainer_with(callback := AutoBatch(**options), max_epochs=1)
    trainer.fit(module := SemiSupervised(), {"unlabelled": loader(8, 192), "labelled": loader(2)})
    assert (callback.batch_size, module.rows_seen) == (4, [(4, 16)] * 12)


@pytest.mark.parametrize("options", [{}, {"batch_size": 16}])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_the_size_is_that_of_the_loader_which_has_the_attributes(options, is_fixed):
    class FromAttribute(SemiSupervised):
        batch_size = 8

        def train_dataloader(self):
            return {
                "labelled": loader(2 if is_fixed else self.batch_size // 4),
                "unlabelled": loader(self.batch_size, 192),
            }

    trainer_with(AutoBatch(multiple_of=4, **options), max_epochs=1).fit(module := FromAttribute())
    assert (module.batch_size, module.rows_seen) == (16, [(4, 16)] * 12)


@pytest.mark.parametrize("has_hook", [False, True])
def test_that_on_before_zero_grad_comes_sooner_is_warned_of(has_hook):
    module = Plain(12)
    if has_hook:
        module.on_before_zero_grad = lambda optimizer: None
    with logged() as log:
        trainer_with(AutoBatch(keep_batch_size=True)).fit(module)
    assert any("on_before_zero_grad" in line for line in log) == has_hook


class Manual(Plain):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


@pytest.mark.parametrize(
    ("kind", "effective", "is_warned"), [(Manual, 24, True), (Manual, 12, False), (Plain, 24, False)]
)
def test_accumulation_that_is_left_to_the_step_is_warned_of(kind, effective, is_warned):
    with logged() as log:
        trainer_with(AutoBatch(effective_batch_size=effective)).fit(kind(2))
    assert any("accumulates nothing" in line for line in log) == is_warned


class Augments(Plain):
    def on_after_batch_transfer(self, batch, index):
        return batch[0] * self.net[0].bias[0].detach(), batch[1]

    def on_train_end(self):
        pickle.dumps(self)


@pytest.mark.parametrize(
    "averaging", [pl.callbacks.WeightAveraging, lambda: pl.callbacks.StochasticWeightAveraging(0.1, 1)]
)
def test_a_callback_that_copies_the_module(averaging):
    (by_hand := trainer_with(averaging())).fit(Augments(12))
    holds_a_lock = pl.Callback()
    holds_a_lock.lock = threading.Lock()  # so that a copy which took the Trainer along would fail
    (trainer := trainer_with(AutoBatch(), averaging(), holds_a_lock)).fit(Augments(2))
    assert_identical(outcome(trainer), outcome(by_hand))
