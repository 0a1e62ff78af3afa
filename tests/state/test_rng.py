"""A generator is saved anew however it has moved since the last step."""

import random

import numpy
import pytest
import torch

from autobatch.state.rng import RandomGenerators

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
