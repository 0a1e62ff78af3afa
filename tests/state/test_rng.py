"""A generator is saved anew however it has moved since the last step."""

import random
from types import SimpleNamespace

import numpy
import pytest
import torch

import autobatch
from autobatch.state.rng import RandomGenerators
from autobatch.testing import inject_oom

DRAWS = {
    "python": random.random,
    "python, the spare of a pair": lambda: random.gauss(0, 1),
    "numpy": numpy.random.rand,
    "numpy, the spare of a pair": numpy.random.randn,
    "torch": lambda: float(torch.rand(())),
}


def assert_replays(generators, draw):
    for between_steps in (draw, draw, int, lambda: random.seed(1), lambda: numpy.random.seed(1), draw):
        between_steps()
        restore = generators.save()
        first = [draw() for _ in range(3)]
        restore()
        assert [draw() for _ in range(3)] == first
        restore()


@pytest.mark.parametrize("name", DRAWS)
def test_the_draws_after_a_restore_are_the_same(name):
    assert_replays(RandomGenerators([]), DRAWS[name])


def test_numpy_given_another_bit_generator():
    generators, usual = RandomGenerators([]), numpy.random.get_bit_generator()
    generators.save()
    numpy.random.set_bit_generator(numpy.random.PCG64(0))
    try:
        assert_replays(generators, numpy.random.rand)
    finally:
        numpy.random.set_bit_generator(usual)


SAMPLES = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda own: float(torch.rand((), generator=own))),
    "numpy": (numpy.random.default_rng, lambda own: own.random()),
    "in an object": (lambda seed: SimpleNamespace(rng=random.Random(seed)), lambda own: own.rng.random()),
}


@pytest.mark.parametrize("rows", [8, 300])
@pytest.mark.parametrize("name", SAMPLES)
def test_generators_that_come_with_the_samples_draw_once(name, rows):
    make, draw = SAMPLES[name]
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh())

    def predict(generators):
        return model(torch.tensor([[draw(each)] for each in generators]))

    step = autobatch.infer_step(model, exact=True)(predict)
    step([make(seed) for seed in range(rows)])
    given, plain = ([make(rows + seed) for seed in range(rows)] for _ in range(2))
    expected = predict(plain)
    with inject_oom(model[1], above=rows // 2) as fault:
        torch.testing.assert_close(step(given), expected)
    assert fault.fired
    assert list(map(draw, given)) == list(map(draw, plain))
