"""Steps that take a mean in each round of a loop, whose number of rounds depends on the batch."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autobatch
from autobatch.guard import analyses
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients


def masked_mean(values, mask):
    return (values * mask).sum() / mask.sum()


AT_EACH_TIME = {
    "ignored labels": lambda z, y: F.cross_entropy(z, y),
    "a mask": lambda z, y: masked_mean(z[:, 0].square(), y >= 0),
    "a selection": lambda z, y: z[:, 0].square().masked_select(y >= 0).mean(),
}


def strategies_for(loss, labels):
    """Checks each batch's gradient."""
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 2))
    plain, strategies = copy.deepcopy(model), []
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model(batch[0]), batch[1]))
    with inject_oom(model[0][0], above=4) as fault:
        for y in labels:
            loss(plain(x := torch.randn(*y.shape, 4)), y).backward()
            step((x, y))
            assert_within_rounding(gradients(model), gradients(plain))
            strategies.append(step.strategy)
    assert fault.fired
    return strategies


def over_time(mean):
    return lambda z, y: sum(mean(z[:, time], y[:, time]) for time in range(y.shape[1]))


@pytest.mark.parametrize("name", AT_EACH_TIME)
def test_a_longer_batch_with_padding_at_its_later_times(name):
    short, long = torch.randint(2, (16, 3)), torch.randint(2, (16, 5))
    long[1:4, 3:] = -100
    assert strategies_for(over_time(AT_EACH_TIME[name]), [short, long]) == ["accumulate", "chunk"]


@pytest.mark.parametrize("name", AT_EACH_TIME)
def test_without_padding_only_a_batch_that_is_longer_than_all_before_is_analysed(name):
    labels = [torch.randint(2, (16, length)) for length in (3, 5, 2, 4, 5)]
    with mock.patch.object(analyses, "analyse", wraps=analyses.analyse) as analyse:
        assert strategies_for(over_time(AT_EACH_TIME[name]), labels) == ["accumulate"] * 5
    assert analyse.call_count == 2


def test_a_mean_for_each_class_that_occurs():
    def loss(z, y):
        return torch.stack([F.cross_entropy(z[y == each], y[y == each]) for each in set(y.tolist())]).mean()

    assert strategies_for(loss, [torch.tensor([0, 0, 0, 1, 0, 1, 1, 1] * 2)] * 4) == ["chunk"] * 4
