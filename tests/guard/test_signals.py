"""Signal handlers that run while a step is short of memory, as on pre-emption."""

import copy
import io
import signal

import pytest
import torch
from torch import nn

import autobatch
from autobatch.step.base import current_trial
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, weights
from tests.guard.twins import batch_of, mlp


def contrastive(outputs):
    return (outputs @ outputs.T).logsumexp(1).mean()


class Job:
    """Sends itself a signal in each run of its step that `is_due`."""

    def __init__(self, loss, is_due, number=signal.SIGUSR1):
        self.net = nn.Sequential(mlp(), nn.BatchNorm1d(3) if loss is contrastive else nn.Identity())
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)
        self.loss, self.is_due, self.number, self.should_stop = loss, is_due, number, False

    @autobatch.train_step("net", "optimizer")
    def step(self, batch):
        outputs = self.net(batch)
        if self.is_due(len(batch)):
            signal.raise_signal(self.number)
        return self.loss(outputs)


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("is_in_analysis", [True, False])
@pytest.mark.parametrize(("loss", "strategy"), [(torch.mean, "accumulate"), (contrastive, "chunk")])
def test_a_handler_saves_real_state_and_its_flag_stays_set(loss, strategy, is_in_analysis, handle):
    job, batch, saved = Job(loss, lambda _: (current_trial.get() is not None) == is_in_analysis), batch_of(24)[0], []
    plain = copy.deepcopy(job.net)
    start = copy.deepcopy(plain.state_dict())

    def save(*_):
        job.should_stop = True
        torch.save({name: each.clone() for name, each in job.net.state_dict().items()}, file := io.BytesIO())
        saved.append(file.getvalue())

    handle(save)
    with inject_oom(job.net[0][0], above=7) as fault:
        job.step(batch)
    loss(plain(batch)).backward()
    before_update = copy.deepcopy(plain.state_dict())
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert (bool(fault.fired), job.should_stop, job.step.strategy) == (True, True, strategy)
    assert signal.getsignal(signal.SIGUSR1) is save
    assert_within_rounding(weights(job.net), weights(plain))
    assert saved
    for each in saved:
        torch.testing.assert_close(torch.load(io.BytesIO(each)), start if is_in_analysis else before_update)


def test_ctrl_c_acts_at_once_in_a_split_step():
    job = Job(torch.mean, lambda rows: rows == 6 and current_trial.get() is None, signal.SIGINT)
    before, calls = weights(job.net), []
    job.net.register_forward_hook(lambda _, given, __: calls.append(len(given[0])))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with inject_oom(job.net[0][0], above=7) as fault, pytest.raises(KeyboardInterrupt):
            job.step(batch_of(24)[0])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (bool(fault.fired), calls.count(6)) == (True, 1)
    torch.testing.assert_close(weights(job.net), before, rtol=0, atol=0)
