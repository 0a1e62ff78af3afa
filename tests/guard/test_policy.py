"""When the guard splits, when it grows back, and what it says."""

import gc
import json
import random
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import is_fake

import autobatch
from autobatch.data.micro_batches import halvings, micro_batch_sizes
from autobatch.memory.cpu import CpuMemory
from autobatch.testing import inject_oom
from tests.checks import logged, oom
from tests.guard.twins import Twins, batch_of, mlp
from tests.rigs import card, referee
from tests.workloads import SMALL, MiB, largest_passing, survives


def limited_to(tokens, exponent=1):
    """A step that fails above so many tokens, and the shapes that it was given."""
    model, shapes = nn.Linear(1, 1), []

    @autobatch.train_step(model)
    def step(batch):
        shapes.append(tuple(batch.shape))
        loss = model(batch[:, :1]).mean()
        if batch.shape[0] * batch.shape[1] ** exponent > tokens[0] and not is_fake(loss):  # fakes take no memory
            raise oom()
        return loss

    return step, shapes


@given(rows=st.integers(1, 300), size=st.integers(1, 300), smallest=st.integers(1, 8))
def test_micro_batches_cover_the_batch_and_none_is_too_small(rows, size, smallest):
    sizes = micro_batch_sizes(rows, max(size, smallest), smallest)
    assert sum(sizes) == rows
    assert min(sizes) >= min(smallest, rows)
    largest = [max(micro_batch_sizes(rows, each, smallest)) for each in halvings(rows, smallest)]
    assert largest == sorted(set(largest), reverse=True)
    assert largest[-1] < 2 * smallest or rows < 2 * smallest


def test_one_outlier_does_not_slow_the_rest():
    step, shapes = limited_to([32 * 10])
    for index in range(300):
        step(torch.ones(32, 40 if index == 100 else 10))
    assert (step.stats.split_steps, step.micro_batch_size) == (1, 32)
    assert shapes[-199:] == [(32, 10)] * 199


def test_grows_back_once_a_neighbour_has_gone():
    tokens = [3]
    step, _ = limited_to(tokens)
    with logged() as log:
        step(torch.ones(32, 1))
        assert step.micro_batch_size == 2
        tokens[0] = 32
        for _ in range(15):
            step(torch.ones(32, 1))
    assert step.micro_batch_size == 32
    assert "shrinks from 32 to 16. CUDA out of memory." in log[0]
    assert "grows from 16 to 32" in log[-1]


def test_longer_rows_that_fit_again_are_not_logged_as_a_larger_size():
    tokens = [40]
    step, _ = limited_to(tokens)
    step(torch.ones(8, 10))
    tokens[0] = 1000
    with logged() as log:
        for _ in range(15):
            step(torch.ones(8, 1))
            step(torch.ones(8, 10))
    assert log == ["A micro-batch size of 8 fits again for rows of this length."]


@pytest.mark.parametrize(("rows", "limit"), [(32, 31), (64, 5), (20, 1), (512, 64), (1000, 40)])
def test_a_lasting_limit_costs_few_errors(rows, limit):
    step, _ = limited_to([limit])
    for _ in range(300):
        step(torch.ones(rows, 1))
    assert step.stats.recoveries <= 12
    assert limit / 2 <= step.micro_batch_size <= limit


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("exponent", [1, 2])
def test_short_batches_run_whole_and_long_ones_are_split_before_they_fail(seed, exponent):
    step, _ = limited_to([16 * 100**exponent], exponent)
    lengths = random.Random(seed).choices(range(10, 400), k=300)
    split = []
    for length in lengths:
        step(torch.ones(16, length))
        split.append(step.micro_batch_size < 16)
    assert step.stats.recoveries <= (12 if exponent == 1 else 16)  # the policy takes cost to be linear in length
    short = [
        was_split for was_split, length in zip(split[50:], lengths[50:], strict=True) if length <= 75 / exponent**2
    ]
    assert short
    assert not any(short)


def test_an_allocator_that_keeps_flushing_is_a_reason_to_shrink():
    twins = Twins()
    with mock.patch.object(CpuMemory, "allocator_retries", lambda _: twins.sizes.count(8)), logged() as log:
        for _ in range(6):
            twins.step(batch_of(8))
    assert twins.sizes == [8] * 4 + [4] * 4
    assert "keeps flushing its cache; the micro-batch size shrinks from 8 to 4" in log[0]


@pytest.mark.cuda
@pytest.mark.whole_card
def test_real_thrashing_on_the_gpu():
    model = nn.Linear(1, 1).cuda()
    other_stream = torch.cuda.Stream()

    @autobatch.train_step(model)
    def step(batch):
        for stream in (torch.cuda.current_stream(), other_stream):  # a cached block serves only its own stream
            with torch.cuda.stream(stream):
                torch.empty(len(batch) * 80 * 2**20, dtype=torch.uint8, device="cuda")
        return model(batch).mean()

    with card.leaving(card.GiB):
        for _ in range(6):
            step(torch.ones(8, 1).cuda())
    assert (step.micro_batch_size, step.stats.recoveries) == (4, 0)


def test_state_survives_json_and_spares_the_errors():
    before, after = Twins(limit=2), Twins(limit=2)
    before.step(batch_of(8))
    after.step.load_state_dict(json.loads(json.dumps(before.step.state_dict())))
    assert after.step.micro_batch_size == 2
    after.step(batch_of(8))
    assert after.sizes == [2] * 4
    assert after.step.stats.steps == 2
    with pytest.raises(autobatch.InvalidArgumentError, match="format_version"):
        after.step.load_state_dict({**before.step.state_dict(), "format_version": 3})


def test_an_explicit_setting_wins_over_loaded_state():
    before, after = Twins(limit=2), Twins(min_micro_batch_size=4)
    before.step(batch_of(8))
    after.step.load_state_dict(before.step.state_dict())
    after.step(batch_of(8))
    assert after.sizes == [4, 4]


def test_batch_norm_as_a_last_resort_is_warned_of_and_gets_no_micro_batch_of_one_row():
    twins = Twins(mlp(nn.BatchNorm1d(16)), limit=3)
    with logged() as log:
        twins.step(batch_of(8))
        twins.step(batch_of(9))
    assert twins.sizes == [8, 8, 4, 2, 2, 2, 2, 3, 3, 3]
    (warning,) = (line for line in log if "Inexact step" in line)
    assert "batch_norm` at" in warning
    assert "statistics of the whole batch" in warning


@pytest.mark.parametrize("dynamic", [None, False])
def test_five_shrinks_stay_within_the_recompile_limit(dynamic):
    torch._dynamo.reset()
    graphs = []
    net = mlp()
    twins = Twins(torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=dynamic), limit=4)
    with logged() as log:
        for seed in range(30):
            twins.step(batch_of(100, seed))
    assert twins.step.micro_batch_size == 4
    assert len(graphs) <= (6 if dynamic is False else 2)
    assert "trying 100 again" in log[0]
    assert "torch.compile compiled in this step" in log[0]
    assert any("recompiled in this step, because" in line and "size mismatch" in line for line in log)


def test_a_step_that_is_called_from_compiled_code_recovers():
    torch._dynamo.reset()
    twins = Twins(limit=4)
    compiled = torch.compile(lambda batch: twins.step(batch) * 2, backend="eager")
    with logged() as log:
        for seed in range(2):
            torch.testing.assert_close(compiled(batch_of(12, seed)), twins.plain_step(batch_of(12, seed)) * 2)
    assert twins.step.strategy == "accumulate"
    assert sum("does not reach into" in line for line in log) == 1


def test_the_log_says_when_nothing_was_compiled():
    twins = Twins()
    with inject_oom(twins.model[0]), logged() as log:
        twins.step(batch_of(8))
    assert log[0].endswith("Nothing was compiled in this step.")


@pytest.mark.referee
def test_a_real_shortage_settles_at_once_near_what_fits_and_grows_with_no_error():
    work = SMALL["transformer"][0]()
    step, batch = autobatch.train_step(work.model)(work.loss), work.dataset[:960]
    gc.collect()
    with referee.capacity(referee.live() + 8 * MiB):
        fitting = largest_passing(lambda rows: survives(lambda: work.loss(work.dataset[:rows]).backward()), 960)
        for _ in range(10):
            work.model.zero_grad()
            step(batch)
    assert 0.8 * fitting <= step.micro_batch_size <= fitting
    for _ in range(10):
        step(batch)
    assert (step.strategy, step.stats.recoveries) == ("whole", 1)


def test_a_random_branch_in_python_is_checked_in_every_micro_batch():
    def loss(model, batch):
        scores = model(batch[0])
        return scores.std() if is_late and chance.random() < 0.05 else scores.square().mean()

    chance, is_late = random.Random(1), False
    model = mlp()
    step = autobatch.train_step(model, micro_batch_size=2)(lambda batch: loss(model, batch))
    step(batch_of(32))
    assert step.strategy == "accumulate"
    is_late = True  # so the analysis has seen no draw
    with logged() as log:
        for _ in range(30):
            batch, start = batch_of(32), chance.getstate()
            expected = loss(model, batch).detach()
            chance.setstate(start)
            torch.testing.assert_close(step(batch), expected)
    assert any("draws from Python's" in each for each in log)


def test_a_branch_that_every_analysis_misses_ends_accumulation():
    def loss(batch):
        scores = model(batch[0])
        return scores.std() if batch[0].max() > 50 else scores.square().mean()

    model, batch = mlp(), batch_of(32)
    batch[0][13, 0] = 100
    step = autobatch.train_step(model, micro_batch_size=2)(loss)
    with logged() as log:
        torch.testing.assert_close(step(batch), loss(batch).detach())
    assert any("runs only for some data" in each for each in log)


def test_a_first_failure_collects_only_young_garbage_and_a_second_all():
    for limit, expected in ((4, False), (2, True)):
        twins = Twins(limit=limit)
        gc.collect()
        with mock.patch.object(gc, "collect", wraps=gc.collect) as collect:
            twins.step(batch_of(8))
        assert (mock.call(2) in collect.call_args_list) == expected


def test_the_log_gives_the_batchs_rows_where_only_the_whole_batch_can_run():
    model = nn.Linear(5, 3)
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch).std(0).sum())
    with inject_oom(model, times=2) as fault, logged() as log, pytest.raises(autobatch.NothingFitsError):
        step(torch.randn(20, 5))
    assert (fault.fired, sum("smallest micro-batch size, 20; trying 20" in line for line in log)) == (2, 1)
