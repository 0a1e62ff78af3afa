"""`objective="fastest"`, on a clock that the step itself advances."""

import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.memory.cpu import CpuMemory
from tests.checks import assert_identical, state_of
from tests.distributed.wrapping import batch_for, build


@contextmanager
def timed_step(model, seconds_for):
    now = [0.0]

    def step(batch):
        now[0] += seconds_for(len(batch))
        return model(batch).square().mean()

    clock = SimpleNamespace(perf_counter=lambda: now[0], monotonic=lambda: now[0])
    with mock.patch("autobatch.search.trial.time", clock), mock.patch("autobatch.search.timing.time", clock):
        yield step, now


def fastest(seconds_for, **options):
    model = nn.Linear(2, 1)
    before = state_of(model)
    with timed_step(model, seconds_for) as (step, now):
        report = autobatch.tune(model, DataLoader(torch.ones(1024, 2)), step=step, objective="fastest", **options)
    assert_identical(state_of(model), before)
    return report, now[0]


@pytest.mark.parametrize(
    ("seconds_for", "expected"),
    [
        (lambda rows: 1e-4 * max(rows, 64), 64),
        (lambda rows: 0.1 + 1e-5 * rows, 1024),
        (lambda rows: 1e-4 * (rows + 5), 256),
        (lambda rows: 1e-4 * max(rows, 128) * (2 if rows > 256 else 1), 128),
    ],
)
def test_the_smallest_size_within_three_percent_of_the_best(seconds_for, expected):
    report, _ = fastest(seconds_for)
    assert (report.batch_size, report.largest_passed) == (expected, 1024)
    assert report.limited_by == ("data" if expected == 1024 else "speed")
    assert report.samples_per_second[expected] == pytest.approx(expected / seconds_for(expected), rel=1e-6)
    assert "Samples a second" in str(report)


def test_slow_outliers_do_not_decide():
    chance = random.Random(0)
    assert fastest(lambda rows: 1e-4 * max(rows, 64) * (5 if chance.random() < 0.1 else 1))[0].batch_size == 64


def test_the_time_budget_is_kept():
    report, seconds = fastest(lambda rows: 1e-3 * rows, timing_seconds=8, start=1024)
    assert list(report.samples_per_second) == [256, 512, 1024]
    assert seconds < 2 * 1.024 + 8 + 5 * 0.256


def test_allocator_retries_count_against_a_size():
    retries = [0]

    def seconds_for(rows):
        retries[0] += rows == 1024
        return 0.1 + 1e-5 * rows

    with mock.patch.object(CpuMemory, "allocator_retries", lambda _: retries[0]):
        assert fastest(seconds_for)[0].batch_size == 512


@pytest.mark.ranks(2)
def test_ranks_agree_on_the_slowest_ranks_times():
    model, _, _ = build("fsdp2")
    with timed_step(model, lambda rows: 2e-2 * max(rows, 16 if dist.get_rank() else 4)) as (step, _):
        assert autobatch.find_batch_size(model, DataLoader(batch_for(0, 64)), step=step, objective="fastest") == 16
