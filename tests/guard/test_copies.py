"""A decorated step follows its names, and can be copied and pickled."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, weights
from tests.guard.twins import Twins, batch_of, classify, mlp
from tests.rigs.pool import ROOT

SHARED = mlp()


@autobatch.infer_step(SHARED)
def predict(batch):
    return SHARED(batch)


class Named:
    def __init__(self):
        self.net = mlp()
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1, 0.9)

    @autobatch.train_step("net", "optimizer")
    def step(self, batch):
        return classify(self.net, batch)


class Bound(Named):
    def __init__(self):
        super().__init__()
        self.step = autobatch.train_step(self.net, self.optimizer)(self.loss)

    def loss(self, batch):
        return classify(self.net, batch)


class Closure(Named):
    def __init__(self):
        super().__init__()
        net = self.net
        self.step = autobatch.train_step(net, self.optimizer)(lambda batch: classify(net, batch))


class ClosureOverSelf(Named):
    def __init__(self):
        super().__init__()
        self.step = autobatch.train_step(self.net, self.optimizer)(lambda batch: classify(self.net, batch))


def test_the_next_folds_model_and_optimizer_are_the_ones_that_train():
    owner = Named()
    for fold in range(2):
        owner.__init__()
        plain = Twins(copy.deepcopy(owner.net))
        with inject_oom(owner.net[0], phase="backward") as fault:
            owner.step(batch_of(8, fold))
        plain.plain_step(batch_of(8, fold))
        assert fault.fired
        assert_within_rounding(weights(owner.net), weights(plain.plain))
    owner.optimizer, before = torch.optim.SGD(owner.net.parameters(), 0.0), weights(owner.net)
    owner.step(batch_of(8))
    assert_identical(weights(owner.net), before)
    assert owner.step.stats.steps == 3


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "cloudpickle": lambda thing: pickle.loads(cloudpickle.dumps(thing)),
}


@pytest.mark.parametrize(
    ("kind", "copier"),
    [
        (kind, copier)
        for kind in (Named, Bound, Closure, ClosureOverSelf)
        for copier in COPIERS
        if copier != "pickle" or kind in (Named, Bound)  # it refuses any lambda
    ],
)
def test_a_copy_trains_its_own_model_as_the_original_would(kind, copier):
    original = kind()
    original.step(batch_of(8))
    duplicate, before = COPIERS[copier](original), weights(original.net)
    duplicate.step(batch_of(8, 1))
    assert_identical(weights(original.net), before)
    original.step(batch_of(8, 1))
    assert_identical(weights(duplicate.net), weights(original.net))


def test_a_shallow_copy_has_a_step_of_its_own():
    original = Named()
    original.step(batch_of(8))
    duplicate = copy.copy(original)
    duplicate.__init__()
    before = weights(original.net)
    duplicate.step(batch_of(8))
    assert_identical(weights(original.net), before)
    assert (original.step.stats.steps, duplicate.step.stats.steps) == (1, 1)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_modules_step_is_shared_like_any_function_and_a_method_goes_with_its_instance(copier):
    assert COPIERS[copier](predict) is predict
    owner = Named()
    before = weights(owner.net)
    assert COPIERS[copier](owner.step)(batch_of(8)).isfinite()
    assert_identical(weights(owner.net), before)


def test_an_average_of_a_model_that_holds_its_step():
    model = nn.Linear(5, 3)
    model.step = autobatch.infer_step(model)(lambda batch: model(batch))
    average = torch.optim.swa_utils.AveragedModel(model)
    nn.init.zeros_(model.weight)
    assert_identical(average.module.step(batch_of(4)[0]), average(batch_of(4)[0]))


SCRIPT = """
import pickle, sys, cloudpickle, torch, autobatch
model = torch.nn.Identity()

@autobatch.infer_step(model)
def double(batch):
    return 2 * model(batch)

assert pickle.loads(pickle.dumps(double))(torch.ones(1)) == 2
sys.stdout.buffer.write(cloudpickle.dumps(double))
"""


@pytest.mark.slow
def test_a_step_of_the_main_script_can_be_sent_to_another_process():
    sent = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, timeout=100, check=True)
    assert pickle.loads(sent.stdout)(torch.ones(1)) == 2


def test_another_thread_may_use_the_model_while_a_step_is_analysed():
    model, batch = mlp(), batch_of(16)[0]

    def predict(inputs):
        with ThreadPoolExecutor() as pool:
            pool.submit(model, batch[:1]).result()
        return model(inputs)

    step = autobatch.infer_step(model)(predict)
    with inject_oom(model[0], above=4) as fault:
        outputs = step(batch)
    assert (bool(fault.fired), step.stats.inexact_steps, step.strategy) == (True, 0, "accumulate")
    assert_within_rounding(outputs, model(batch))
