"""The simulated allocator, against torch's."""

import random

import pytest
import torch

from autobatch.memory.cuda import CudaMemory
from autobatch.memory.forecast import Curve, Forecast, Move
from autobatch.memory.simulation import would_fit
from tests.rigs import card
from tests.workloads import MiB


def random_step(chance):
    moves, live = [], []
    for block in range(40):
        moves.append(Move(block, Curve(int(2 ** chance.uniform(12, 27)))))
        live.append(block)
        while live and (block == 39 or chance.random() < 0.4):
            moves.append(Move(live.pop(chance.randrange(len(live))), None))
    return moves


def test_a_segment_that_is_partly_used_cannot_be_given_back():
    large, small, larger = (Curve(size * MiB) for size in (100, 20, 110))
    moves = [Move(0, large), Move(0, None), Move(1, small), Move(2, larger), Move(1, None), Move(2, None)]
    assert [would_fit(moves, 1, room * MiB) for room in (209, 210)] == [False, True]
    assert would_fit([*moves[:2], moves[3], moves[2], *moves[4:]], 1, 130 * MiB)


@pytest.mark.cuda
def test_it_agrees_with_the_real_allocator():
    chance, memory, verdicts = random.Random(0), CudaMemory(torch.device("cuda", 0)), []
    for _ in range(60):
        card.fresh()
        moves, room = random_step(chance), chance.randrange(100, 400, 2) * MiB + MiB
        real = memory.replay_allocations(Forecast([], moves, False, moves), 1, torch.cuda.memory_reserved() + room)
        verdicts.append((would_fit(moves, 1, room), real))
    assert {real for _, real in verdicts} == {False, True}
    assert sum(ours != real for ours, real in verdicts) <= 2  # ties between blocks are broken by address
