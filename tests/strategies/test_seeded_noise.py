"""A step that seeds a generator would draw the same noise for every part of its batch."""

import copy

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients
from tests.strategies.kinds import Block, Net, batch_of, each_token

GENERATOR = torch.Generator()


def forked(shape):
    with torch.random.fork_rng([]):
        torch.manual_seed(3)
        return torch.randn(shape)


SEEDED = {
    "a new generator": lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(3)),
    "a new generator with its default seed": lambda shape: torch.rand(shape, generator=torch.Generator()),
    "a kept generator": lambda shape: torch.empty(shape).normal_(generator=GENERATOR.manual_seed(3)),
    "the global generator": lambda shape: torch.manual_seed(3) and torch.randn(shape),
    "its own initial seed": lambda shape: torch.manual_seed(torch.initial_seed()) and torch.randn(shape),
    "a fork": forked,
    "a seed from the rows": lambda shape: torch.manual_seed(shape[0]) and torch.randn(shape),
    "dropout": lambda shape: torch.manual_seed(3) and torch.dropout(torch.ones(shape), 0.5, True),
}
UNSEEDED = {
    "the global generator": torch.randn,
    "a time for each row, then noise": lambda shape: torch.randint(9, (shape[0], 1, 1)) * torch.randn(shape),
    "a kept generator": lambda shape: torch.randn(shape, generator=GENERATOR),
    "dropout": lambda shape: torch.dropout(torch.ones(shape), 0.5, True),
}


def noisy_loss(model, batch, noise):
    return each_token(model, {**batch, "x": batch["x"] + noise(batch["x"].shape)}).mean()


def strategy_beside_a_plain_step(model, loss, **fault):
    plain, batch = copy.deepcopy(model), batch_of(rows=8)
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))
    with inject_oom(model.head, **fault) as fault:
        step(batch)
    assert fault.fired
    state = torch.get_rng_state()
    loss(plain, batch).backward()
    assert_within_rounding(gradients(model), gradients(plain), 2e-5)
    assert_identical(state, torch.get_rng_state())
    return step.strategy


@pytest.mark.parametrize("noise", SEEDED)
def test_the_noise_is_drawn_once_for_the_whole_batch(noise):
    def loss(model, batch):
        return noisy_loss(model, batch, SEEDED[noise])

    assert strategy_beside_a_plain_step(Net(), loss, above=2) == "chunk"


class Noise(nn.Module):
    def forward(self, x):
        return x + forked(x.shape)


def test_a_module_that_seeds_is_not_chunked():
    model = Net(lambda: Block(Noise()))
    assert strategy_beside_a_plain_step(model, lambda *given: each_token(*given).mean()) == "checkpoint"


def test_samples_from_one_seed_do_not_repeat_within_a_batch():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def sample(prompts):
        return model(prompts + SEEDED["a new generator"](prompts.shape))

    with inject_oom(model[2], above=2) as fault:
        samples = autobatch.infer_step(model, exact=True)(sample)(torch.zeros(8, 4))
    assert fault.fired
    torch.testing.assert_close(samples, sample(torch.zeros(8, 4)))


@pytest.mark.parametrize("noise", UNSEEDED)
def test_a_generator_that_is_only_drawn_from_allows_accumulation(noise):
    model = Net()
    step = autobatch.train_step(model, micro_batch_size=2)(lambda batch: noisy_loss(model, batch, UNSEEDED[noise]))
    step(batch_of(rows=8))
    assert step.strategy == "accumulate"
