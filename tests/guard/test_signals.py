"""Signal handlers that run while a step is short of memory, as on pre-emption."""

import copy
import io
import signal
from itertools import count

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
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert (bool(fault.fired), job.should_stop, job.step.strategy) == (True, True, strategy)
    assert signal.getsignal(signal.SIGUSR1) is save
    assert_within_rounding(weights(job.net), weights(plain))
    assert saved
    for each in saved:
        torch.testing.assert_close(torch.load(io.BytesIO(each)), start if is_in_analysis else plain.state_dict())


@pytest.mark.parametrize(("presses", "micro_batches"), [(1, 4), (2, 2)])
def test_ctrl_c_lets_a_split_step_end_unless_it_is_pressed_again(presses, micro_batches):
    job = Job(torch.mean, lambda rows: rows == 6 and next(calls) < presses, signal.SIGINT)
    plain, batch, calls = copy.deepcopy(job.net), batch_of(24)[0], count()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with inject_oom(job.net[0][0], above=7) as fault, pytest.raises(KeyboardInterrupt):
            job.step(batch)
    finally:
        signal.signal(signal.SIGINT, previous)
    if presses == 1:
        plain(batch).mean().backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
    assert (bool(fault.fired), next(calls)) == (True, micro_batches)
    assert_within_rounding(weights(job.net), weights(plain))
    assert {parameter.grad for parameter in job.net.parameters()} == {None}
