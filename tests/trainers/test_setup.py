"""Trainers that make their own loader or schedule, which a search has them do twice."""

import random

import pytest
import torch
import transformers
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import autobatch
from autobatch.transformers import attach
from tests.checks import assert_identical, assert_within_rounding, weights
from tests.trainers.runs import causal
from tests.trainers.test_own_state import trained

pytestmark = pytest.mark.xdist_group("trainers")
OPTIONS = {"max_steps": -1, "num_train_epochs": 1, "learning_rate": 0.1}


class WarmsUp(transformers.Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = lr_scheduler.LinearLR(self.optimizer, 0.2, total_iters=num_training_steps)


class KeepsItsSchedule(transformers.Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = self.lr_scheduler or lr_scheduler.CosineAnnealingLR(self.optimizer, num_training_steps)


class KeepsItsLoader(transformers.Trainer):
    loader = None

    def get_train_dataloader(self):
        self.loader = self.loader or super().get_train_dataloader()
        return self.loader


class Shuffles(transformers.Trainer):
    def get_train_dataloader(self):
        random.shuffle(self.train_dataset)
        return super().get_train_dataloader()


class Oversamples(transformers.Trainer):
    def get_train_dataloader(self):
        self.train_dataset = self.train_dataset + self.train_dataset[:16]
        return super().get_train_dataloader()


class Blocks:
    """A batch sampler that does not state its size."""

    def __init__(self, rows):
        self.blocks = [each.tolist() for each in torch.arange(64).split(rows)]

    def __iter__(self):
        return iter(self.blocks)

    def __len__(self):
        return len(self.blocks)


class HasItsOwnSampler(transformers.Trainer):
    def rows(self):
        return self.args.per_device_train_batch_size

    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, batch_sampler=Blocks(self.rows()), collate_fn=self.data_collator)


@pytest.mark.parametrize(("steps", "options"), [(4, {}), (1, {"effective_batch_size": 16})])
@pytest.mark.parametrize("kind", [WarmsUp, KeepsItsSchedule, KeepsItsLoader, Shuffles, Oversamples, HasItsOwnSampler])
def test_the_run_equals_one_given_the_sizes_by_hand(kind, steps, options):
    expected = trained(lambda: causal(kind, per_device_train_batch_size=16, **OPTIONS))
    found = trained(
        lambda: causal(kind, per_device_train_batch_size=4, gradient_accumulation_steps=steps, **OPTIONS),
        lambda trainer: attach(trainer, find_batch_size=True, **options),
    )
    assert_within_rounding(found, expected)


class HasItsOwnSize(transformers.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, 4, collate_fn=self.data_collator))


class HasItsOwnSizeAndSampler(HasItsOwnSampler):
    def rows(self):
        return 4


@pytest.mark.parametrize("kind", [HasItsOwnSize, HasItsOwnSizeAndSampler])
def test_a_loader_that_keeps_its_size_is_refused_before_any_update(kind):
    trainer = causal(kind, per_device_train_batch_size=4, gradient_accumulation_steps=4, **OPTIONS)
    before, handle = weights(trainer.model), attach(trainer, find_batch_size=True)
    for _ in range(2):
        with pytest.raises(autobatch.InvalidArgumentError, match="in a way of its own"):
            trainer.train()
    assert_identical(weights(trainer.model), before)
    handle.detach()
    assert trainer.train().global_step == 4


class InTrials(transformers.Trainer):
    rows = None

    def _hp_search_setup(self, trial):
        if self.rows:
            self._train_batch_size = self.args.per_device_train_batch_size = self.rows


def test_a_later_run_starts_from_the_users_own_sizes():
    trainer = causal(InTrials, per_device_train_batch_size=4, gradient_accumulation_steps=4, **OPTIONS)
    handle = attach(trainer, find_batch_size=True)
    assert (trainer.train().global_step, handle.batch_size) == (4, 16)
    trainer.rows = 2
    assert (trainer.train().global_step, handle.batch_size) == (8, 8)
    trainer.args.gradient_accumulation_steps = 2
    assert (trainer.train().global_step, handle.batch_size) == (16, 4)
