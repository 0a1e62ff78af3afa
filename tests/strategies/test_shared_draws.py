"""A random draw that applies to the whole batch must be made once, and not again for each of its parts."""

import copy
import random
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.state.rng import RandomGenerators
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.distributed.wrapping import Unit
from tests.rigs import card

OWN = numpy.random.default_rng(0)
TABLE = torch.linspace(1, 3, 64).view(8, 8)

FACTORS = {
    "Beta": lambda rows: torch.distributions.Beta(0.4, 0.4).sample(),
    "Gamma": lambda rows: torch.distributions.Gamma(2.0, 1.0).sample(),
    "Binomial": lambda rows: torch.distributions.Binomial(20, 0.5).sample(),
    "multinomial": lambda rows: 1 + torch.multinomial(torch.ones(9), 1),
    "poisson": lambda rows: torch.poisson(torch.tensor(9.0)),
    "in place": lambda rows: torch.zeros(()).log_normal_(),
    "the first row's": lambda rows: torch.rand(rows)[0],
    "a slice of the rows'": lambda rows: (torch.ones(rows) + torch.rand(rows))[:1],
}
INDICES = {
    "Python": lambda rows: random.randrange(4),
    "NumPy": lambda rows: numpy.random.randint(4),
    "a kept generator": lambda rows: OWN.integers(4),
    "item": lambda rows: torch.randint(4, ()).item(),
    "multinomial": lambda rows: torch.multinomial(torch.ones(4), 1).item(),
    "a list": lambda rows: torch.randint(4, (rows,)).tolist()[0],
}
USES = {
    "a crop": lambda model, x, index: model.body(x.repeat(1, 2)[:, index : index + 8]),
    "a head": lambda model, x, index: model.heads[index](model.body(x)),
    "a table": lambda model, x, index: model.body(x * TABLE[index]),
    "padding": lambda model, x, index: F.pad(model.body(x), (0, index)),
    "a depth": lambda model, x, index: nn.Sequential(*model.heads[: index + 1])(model.body(x)),
}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.body, self.heads = Unit(8), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def strategy_beside_a_plain_step(function, **options):
    """Also checks the loss and the gradients, over several batches and so for several draws."""
    plain = copy.deepcopy(model := Model(function))
    step = autobatch.train_step(model, exact=True, **options)(lambda batch: model(batch).square().mean())
    for batch in torch.randn(3, 16, 8):
        draw_again = RandomGenerators([], [OWN]).save()
        (expected := plain(batch).square().mean()).backward()
        draw_again()
        with inject_oom(model.body.up, above=2):
            assert_within_rounding([step(batch)], [expected.detach()])
    assert step.stats.recoveries
    assert_within_rounding(gradients(model), gradients(plain))
    return step.strategy


@pytest.mark.parametrize("factor", FACTORS.values(), ids=FACTORS)
def test_a_factor_is_drawn_once(factor):
    assert strategy_beside_a_plain_step(lambda model, x: model.body(x * factor(len(x)))) == "chunk"


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_an_index_is_drawn_once(index, use):
    assert strategy_beside_a_plain_step(lambda model, x: use(model, x, index(len(x)))) == "chunk"


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_inference_draws_once_too(index):
    model, batch = Model(lambda model, x: USES["a crop"](model, x, index(len(x)))), torch.randn(16, 8)
    draw_again, expected = RandomGenerators([], [OWN]).save(), model(batch)
    draw_again()
    with inject_oom(model.body.up, above=2) as fault:
        output = autobatch.infer_step(model, exact=True)(lambda batch: model(batch))(batch)
    assert fault.fired
    torch.testing.assert_close(output, expected)


def strategy_when_split(model, loss, batch, **options):
    step = autobatch.train_step(model, micro_batch_size=2, **options)(loss)
    step(batch)
    return step.strategy


def test_noise_for_each_row_is_accumulated_also_if_it_is_returned():
    def loss(batch):
        times = torch.randint(8, (len(batch),))
        return model(batch * TABLE[times] + torch.randn_like(batch)).square().mean(), times.tolist()

    model = Unit(8)
    assert strategy_when_split(model, loss, torch.randn(8, 8)) == "accumulate"


@pytest.mark.parametrize(
    "noise",
    [
        lambda rows: torch.rand(rows // 2, 8).repeat(2, 1),
        lambda rows: torch.rand(rows // 2, 8).repeat_interleave(2, 0),
        lambda rows: torch.cat([half := torch.rand(rows // 2, 8), -half]),
        lambda rows: torch.cat([half := torch.rand(rows // 2), -half]).view(rows, 1),
        lambda rows: torch.rand(rows).repeat(8).view(rows, 8),
    ],
    ids=["repeated", "interleaved", "antithetic", "reshaped", "repeated across rows"],
)
def test_noise_that_some_rows_share_is_drawn_once(noise):
    assert strategy_beside_a_plain_step(lambda model, x: model.body(x * noise(len(x))), multiple_of=2) == "chunk"


def test_noise_that_is_repeated_with_its_rows_is_accumulated():
    def loss(batch):
        return model(batch.repeat(2, 1) * torch.rand(len(batch), 1).repeat(2, 8)).square().mean()

    model = Unit(8)
    assert strategy_when_split(model, loss, torch.randn(8, 8)) == "accumulate"


def test_weight_says_that_numpys_noise_is_for_each_row():
    def loss(batch):
        return model(batch + torch.from_numpy(OWN.normal(size=batch.shape)).float()).square().mean()

    model = Unit(8)
    assert strategy_when_split(model, loss, torch.randn(8, 8), weight="rows") == "accumulate"


def test_another_threads_draws_are_not_the_steps():
    def prefetch():
        for _ in range(next(amounts)):
            random.random()

    def loss(batch):
        (thread := threading.Thread(target=prefetch)).start()
        thread.join()
        return model(batch).square().mean()

    model, amounts = Unit(8), iter(range(1, 1000))
    assert strategy_when_split(model, loss, torch.randn(8, 8)) == "accumulate"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_dropout_between_recurrent_layers_is_accumulated(device):
    if device == "cuda":  # the dry GPU computes nothing, so a loss there is whatever an earlier test left in memory
        card.fresh()
    model, batch = nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True, device=device), torch.randn(8, 5, 8, device=device)
    assert strategy_when_split(model, lambda batch: model(batch)[0].square().mean(), batch) == "accumulate"
