"""Changes to the model between two steps, once the step has been run and analysed without them."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding
from tests.guard.twins import batch_of, classify


def add_a_parametrization(model, _):
    parametrizations.spectral_norm(model[2], n_power_iterations=1)


def add_a_hook_of_torchs(model, _):
    nn.utils.spectral_norm(model[2])


def start_the_power_iteration(model, _):
    model[4].train()


def add_an_adapter(model, _):
    model[2].adapter = nn.BatchNorm1d(16)
    model[2].register_forward_hook(lambda module, _, output: output + module.adapter(output))


def add_a_global_hook(model, stack):
    def normalize(module, given, _):
        return (given[0] / given[0].norm(),) if module is model[3] else None

    stack.enter_context(nn.modules.module.register_module_full_backward_hook(normalize))


def add_a_second_gradient_hook(model, _):
    model[4].bias.register_hook(torch.sign)


def train(change, *, fails):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    with torch.no_grad():
        parametrizations.spectral_norm(model[4]).eval().parametrizations.weight.original.normal_()
    model[4].bias.register_hook(lambda gradient: gradient * 2)
    step = autobatch.train_step(model, torch.optim.SGD(model.parameters(), 0.1))(lambda batch: classify(model, batch))
    whole, strategies = step.state_dict(), []
    with ExitStack() as stack:
        for index in range(4):
            if index == 2:
                change(model, stack)
            step.load_state_dict(whole)  # so that each batch is first tried whole
            with inject_oom(model[0], phase="backward", after=0 if fails else 1) as fault:
                step(batch_of(24, index))
            assert fault.fired == fails
            strategies.append(step.strategy)
    return list(model.state_dict().values()), strategies


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    "change",
    [
        add_a_parametrization,
        add_a_hook_of_torchs,
        start_the_power_iteration,
        add_an_adapter,
        add_a_global_hook,
        add_a_second_gradient_hook,
    ],
)
def test_the_state_is_that_of_an_undisturbed_run(change):
    (expected, _), (actual, strategies) = (train(change, fails=fails) for fails in (False, True))
    assert strategies[:2] == ["accumulate"] * 2
    assert set(strategies[2:]) <= {"chunk", "checkpoint"}
    assert_within_rounding(actual, expected)
