"""A search puts back the state that a step makes at its first call, and leaves a log of the trials alone."""

import copy
import logging
import os
import signal
from collections import deque
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, logged, weights
from tests.guard.twins import batch_of, classify, mlp


def baseline_in_a_variable(model):
    baseline = None

    def loss(batch):
        nonlocal baseline
        value = classify(model, batch)
        baseline = value.detach() if baseline is None else baseline.lerp(value.detach(), 0.1)
        return value / baseline

    return loss


def baseline_in_a_dictionary(model):
    state = {}

    def loss(batch):
        value = classify(model, batch)
        return value / state.setdefault("first", value.detach()).item()

    return loss


def new_attribute_beside_a_count(model):
    state = SimpleNamespace(count=0)

    def loss(batch):
        outputs = model(batch[0])
        if not hasattr(state, "total"):
            state.total = torch.zeros(3)
        state.count += 1
        state.total.data.add_(outputs.detach().mean(0))
        return F.cross_entropy(outputs - state.total / state.count, batch[1])

    return loss


def empty_queue(model):
    queue = deque(maxlen=20)

    def loss(batch):
        queue.append((outputs := model(batch[0])).detach())
        return (outputs @ torch.cat(list(queue)).T).logsumexp(1).mean()

    return loss


def bank_that_grows(model):
    bank = torch.empty(0, 3)

    def loss(batch):
        nonlocal bank
        bank = torch.cat([bank, (outputs := model(batch[0])).detach()])[-100:]
        return (outputs @ bank.T).logsumexp(1).mean()

    return loss


def copy_of_the_model(model):
    teacher = None

    def loss(batch):
        nonlocal teacher
        if teacher is None:
            teacher = copy.deepcopy(model).requires_grad_(False)
        teacher[2].bias.lerp_(model[2].bias.detach() + 1, 0.5)
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    return loss


def hidden_state(model):
    """A batch of another size raises an error before any operator has seen the state."""
    hidden = None

    def loss(batch):
        nonlocal hidden
        outputs = model(batch[0])
        if hidden is not None and hidden.shape != outputs.shape:
            raise RuntimeError("Expected another size of the hidden state.")
        outputs = outputs if hidden is None else outputs + hidden
        hidden = outputs.detach()
        return F.cross_entropy(outputs, batch[1])

    return loss


def hook_with_a_handle(model):
    handles = []

    def loss(batch):
        if not handles:
            handles.append(model[0].register_forward_hook(lambda _, __, output: output * 3))
        return classify(model, batch)

    return loss


def seeded_generator(model):
    state = SimpleNamespace(generator=None)

    def loss(batch):
        state.generator = state.generator or torch.Generator().manual_seed(1)
        return classify(model, batch) * torch.rand((), generator=state.generator)

    return loss


LOSSES = (
    hook_with_a_handle,
    seeded_generator,
    baseline_in_a_variable,
    baseline_in_a_dictionary,
    new_attribute_beside_a_count,
    empty_queue,
    bank_that_grows,
    copy_of_the_model,
    hidden_state,
)


def loader_of(rows):
    return DataLoader(TensorDataset(*batch_of(rows, seed=9)))


def trained(make_loss, search, *, is_decorated=False):
    torch.manual_seed(0)
    model = mlp()
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), make_loss(model)
    step = autobatch.train_step(model, optimizer)(loss)
    if search is not None:
        with logged(logging.WARNING) as log:
            report = autobatch.tune(model, loader_of(32), step=step if is_decorated else loss, **search)
        assert (report.batch_size, log) == (32, [])
    for seed in range(3):
        step(batch_of(8, seed))
    return weights(model)


@pytest.mark.parametrize("is_decorated", [False, True])
@pytest.mark.parametrize("search", [{}, {"start": 32}], ids=["probes", "start"])
@pytest.mark.parametrize("make_loss", LOSSES)
def test_training_is_as_without_a_search(make_loss, search, is_decorated):
    assert_identical(trained(make_loss, search, is_decorated=is_decorated), trained(make_loss, None))


def test_it_is_put_back_after_a_hit_in_the_cache(tmp_path):
    for _ in range(2):
        assert_identical(trained(empty_queue, {"cache": tmp_path / "sizes.json"}), trained(empty_queue, None))


class Momentum:
    """An optimizer that does not derive from torch's."""

    def __init__(self, model):
        self.model, self.velocities = model, [None]

    @torch.no_grad()
    def step(self):
        parameters = list(self.model.parameters())
        self.velocities[0] = self.velocities[0] or tuple(torch.zeros_like(each) for each in parameters)
        for parameter, velocity in zip(parameters, self.velocities[0], strict=True):
            parameter -= velocity.mul_(0.9).add_(parameter.grad)
        self.model.zero_grad()


def test_every_trial_measures_the_state_of_a_hand_written_optimizer():
    model = mlp(nn.Linear(16, 500), nn.Linear(500, 500), nn.Linear(500, 16))
    optimizer = Momentum(model)

    def step(batch):
        classify(model, batch).backward()
        optimizer.step()

    report = autobatch.tune(model, loader_of(8), step=step)
    assert optimizer.velocities == [None]
    peaks = [trial.peak_bytes for trial in report.trials]
    assert min(peaks) > max(peaks) - model[2].weight.nbytes / 2


@pytest.mark.parametrize("is_decorated", [False, True])
def test_a_log_beside_the_state_is_left_alone(is_decorated):
    model, losses, last = mlp(), [], {}
    loss = empty_queue(model)

    def step(batch):
        value = loss(batch)
        losses.append(value.detach())
        last["weight"] = model[0].weight.detach()
        return value

    report = autobatch.tune(model, loader_of(32), step=autobatch.train_step(model)(step) if is_decorated else step)
    assert len(losses) > len(report.trials)
    assert "weight" in last


def test_a_step_that_keeps_nothing_gets_no_further_probe():
    model, sizes = mlp(), []
    report = autobatch.tune(model, loader_of(32), step=lambda x: sizes.append(len(x[0])) or classify(model, x))
    assert sizes[:3] == [trial.batch_size for trial in report.trials[:3]] == [2, 3, 5]


def test_an_error_from_a_signal_handler_is_not_lost_in_that_probe():
    model, calls = mlp(), []
    loss = empty_queue(model)

    def step(batch):
        calls.append(len(batch[0]))
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGUSR1)
        return loss(batch)

    def handler(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            autobatch.tune(model, loader_of(32), step=step)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert calls == [2, 2]


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (None, lambda state: setattr(state, "value", 0.5)),
        (False, lambda state: setattr(state, "value", True)),
        (None, lambda state: setattr(state, "value", numpy.ones(3))),
        ({}, lambda state: state.value.setdefault("first loss", 0.5)),
        ([], lambda state: state.value.append(0.5)),
    ],
    ids=["number", "flag", "array", "entry", "floats"],
)
def test_a_value_that_is_not_put_back_is_named(before, change):
    model, state = mlp(), SimpleNamespace(value=before)

    def step(batch):
        change(state)
        return classify(model, batch)

    with logged(logging.WARNING) as log:
        autobatch.tune(model, loader_of(8), step=step)
    assert "`value`, which it does not put back" in log[0]


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
@pytest.mark.parametrize("how", ["healthy", "retried", "searched"])
def test_a_custom_step_may_create_its_scheduler(how):
    def train(how):
        torch.manual_seed(0)
        model, scheduler = mlp(), None
        optimizer = torch.optim.SGD(model.parameters(), 0.5)

        def step(batch):
            nonlocal scheduler
            scheduler = scheduler or torch.optim.lr_scheduler.LinearLR(optimizer, 0.1)
            classify(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

        step = step if how == "plain" else autobatch.custom_step(model, optimizer, exact=True)(step)
        if how == "searched":
            autobatch.tune(model, loader_of(8), step=step)
        with inject_oom(model[0], above=4 if how == "retried" else 8) as fault:
            for seed in range(3):
                step(batch_of(8, seed))
        assert bool(fault.fired) == (how == "retried")
        return weights(model)

    assert_within_rounding(train(how), train("plain"))
