"""Decorated steps that several threads call, as a server's do."""

import copy
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import autobatch
from autobatch.guard.turns import Turn
from autobatch.step.base import current_trial
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, logged
from tests.guard.twins import batch_of, classify, mlp

SECONDS = 30


@pytest.mark.parametrize("has_two_steps", [False, True])
def test_each_thread_gets_its_whole_batchs_result(has_two_steps):
    model = mlp()
    plain, batches = copy.deepcopy(model), [batch_of(8 * (1 + seed % 3), seed)[0] for seed in range(40)]
    steps = [autobatch.infer_step(model)(lambda batch: model(batch).softmax(0)) for _ in range(1 + has_two_steps)]
    with inject_oom(model[0], above=7) as fault, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda index: steps[index % len(steps)](batches[index]), range(40), timeout=SECONDS))
    assert fault.fired
    assert_within_rounding(outputs, [plain(batch).softmax(0).detach() for batch in batches])
    assert sum(step.stats.steps for step in steps) == 40
    assert {(step.strategy, step.stats.inexact_steps) for step in steps} == {("chunk", 0)}
    assert "forward" not in vars(model)


def test_steps_of_different_models_run_side_by_side():
    both = threading.Barrier(2, timeout=SECONDS)

    def predict(model):
        return autobatch.infer_step(model)(lambda _: both.wait())(torch.ones(2))

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(predict, [mlp(), mlp()])) == {0, 1}


def test_a_training_step_may_wait_for_a_thread_that_labels_its_batch():
    model, pool = mlp(), ThreadPoolExecutor(1)
    label = autobatch.infer_step(model)(lambda inputs: model(inputs).argmax(1))
    step = autobatch.train_step(model)(lambda x: classify(model, (x, pool.submit(label, x).result(SECONDS))))
    with pool:
        step(batch_of(8)[0])
    assert (step.stats.steps, label.stats.steps) == (1, 1)


def test_a_step_that_waits_for_a_thread_with_the_same_model_does_not_hang():
    model, pool, inputs = mlp(), ThreadPoolExecutor(1), batch_of(8)[0]
    inner = autobatch.infer_step(model)(model)
    outer = autobatch.infer_step(model)(lambda batch: pool.submit(inner, batch).result(SECONDS))
    with pool, mock.patch("autobatch.guard.turns._PATIENCE_SECONDS", 0.01), logged() as messages:
        assert torch.equal(outer(inputs), model(inputs))
    assert ["goes on beside it" in each for each in messages] == [True]


def test_calls_of_one_step_wait_however_long_it_takes():
    inside, counts = [], []

    @autobatch.infer_step(mlp())
    def slow(batch):
        inside.append(None)
        time.sleep(0.1)
        counts.append(len(inside))
        inside.pop()

    with mock.patch("autobatch.guard.turns._PATIENCE_SECONDS", 0.01), ThreadPoolExecutor(3) as pool:
        list(pool.map(slow, torch.ones(3, 2), timeout=SECONDS))
    assert counts == [1, 1, 1]


def test_a_forked_process_does_not_wait_for_its_parents_threads():
    model, pool = mlp(), ThreadPoolExecutor(1)
    step = autobatch.infer_step(model)(model)
    turn = Turn(mock.Mock(is_training=False, model=mock.Mock(module=model)), step)
    with pool, ThreadPoolExecutor(1) as child:
        pool.submit(turn.__enter__).result()
        try:
            with mock.patch("os.getpid", return_value=os.getpid() + 1):
                assert child.submit(step, batch_of(4)[0]).result(SECONDS).shape == (4, 3)
        finally:
            pool.submit(turn.__exit__).result()


def overlap(make_step):
    """Run two steps so that the first to begin is the first to end. Each calls its argument once it is under way."""
    first_began, second_began = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(make_step(lambda: (first_began.set(), second_began.wait(SECONDS))))
        assert first_began.wait(SECONDS)
        pool.submit(make_step(lambda: (second_began.set(), first.result(SECONDS)))).result(SECONDS)


def test_overlapping_recoveries_leave_compilation_on():
    def make_step(under_way):
        model = mlp()

        @autobatch.infer_step(model, micro_batch_size=4)
        def step(batch):
            outputs = model(batch).softmax(0)
            if current_trial.get() is None:
                under_way()
            return outputs

        steps.append(step)
        return lambda: step(batch_of(8)[0])

    steps, graphs = [], []
    compiled = torch.compile(lambda x: x.cos().sin(), backend=lambda graph, _: graphs.append(graph) or graph)
    thresholds = gc.get_threshold()
    overlap(make_step)
    compiled(torch.ones(2))
    assert ([step.strategy for step in steps], len(graphs), gc.get_threshold()) == (["chunk"] * 2, 1, thresholds)


@pytest.mark.cuda
def test_overlapping_steps_leave_no_memory_limit_behind():
    def make_step(under_way):
        step = autobatch.infer_step(mlp().cuda(), memory_limit=0.5)(lambda _: under_way())
        return lambda: step(torch.ones(2))

    before = torch.cuda.get_per_process_memory_fraction()
    overlap(make_step)
    assert torch.cuda.get_per_process_memory_fraction() == before > 0.5
