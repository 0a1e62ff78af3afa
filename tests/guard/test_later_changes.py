"""Changes to the model between two steps, once the step has been run and analysed without them."""

import logging
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, logged, weights
from tests.guard.twins import Twins, batch_of, classify, mlp


class Normalized(torch.autograd.Function):
    @staticmethod
    def forward(_, inputs):
        return inputs.view_as(inputs)

    @staticmethod
    def backward(_, gradient):
        return gradient / gradient.norm()


class Activation(nn.Module):
    """What it does to its output is switched on later, and runs no operator."""

    def __init__(self):
        super().__init__()
        self.extra = None

    def forward(self, inputs):
        output = inputs.tanh()
        return output if self.extra is None else self.extra(output)


def switch_on_an_autograd_function(model, _):
    model[1].extra = Normalized.apply


def switch_on_a_hook(model, _):
    def hooked(output):
        output.register_hook(lambda gradient: gradient / gradient.norm())
        return output

    model[1].extra = hooked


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
    model = nn.Sequential(nn.Linear(5, 16), Activation(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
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
        switch_on_an_autograd_function,
        switch_on_a_hook,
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


def train_with_a_later_head(make_head, failing):
    """The head lies too far from the function for the look that each step takes."""
    torch.manual_seed(0)
    model, job = mlp(), SimpleNamespace(state=SimpleNamespace(heads={"task": nn.Identity()}))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @autobatch.train_step(model, optimizer)
    def step(batch):
        return classify(lambda inputs: job.state.heads["task"](model(inputs)), batch)

    whole = step.state_dict()
    for index in range(5):
        if index == 2:
            head = job.state.heads["task"] = make_head()
            optimizer.param_groups[0]["params"] += head.parameters()
        step.load_state_dict(whole)
        with inject_oom(model[0], phase="backward", after=0 if index in failing else 1) as fault:
            step(batch_of(24, index))
        assert fault.fired == (index in failing)
    return model, head


def test_a_head_that_is_added_far_from_the_function_keeps_no_gradient_of_a_failed_attempt():
    expected, actual = (train_with_a_later_head(lambda: nn.Linear(3, 3), failing) for failing in ((), (2, 4)))
    assert_within_rounding(weights(nn.ModuleList(actual)), weights(nn.ModuleList(expected)))


def test_one_that_no_optimizer_has_is_found_by_the_first_failure_which_is_warned_of():
    with logged() as messages:
        _, head = train_with_a_later_head(lambda: nn.BatchNorm1d(3, affine=False), (2, 3, 4))
    assert sum("may be made twice for this batch" in each for each in messages) == 1
    assert head.num_batches_tracked == 3 + 1


def test_a_far_module_that_the_step_does_not_use_is_not_warned_of():
    model, job = mlp(), SimpleNamespace(state=SimpleNamespace(best={}), classify=classify)
    step = autobatch.train_step(model)(lambda batch: job.classify(model, batch))
    step(batch_of(24))
    job.state.best["model"] = mlp(nn.BatchNorm1d(16))
    with inject_oom(model[0], above=7) as fault, logged(logging.WARNING) as messages:
        step(batch_of(24))
    assert (fault.fired, step.strategy) == (2, "accumulate")
    assert [each for each in messages if not each.startswith("Ran out of memory")] == []


class Centred(nn.Module):
    """Its running mean is a placeholder until the first call."""

    def __init__(self, placeholder):
        super().__init__()
        self.mean = placeholder

    def forward(self, x):
        if not torch.is_tensor(self.mean):
            self.mean = torch.zeros(x.shape[1])
        return x - self.mean.lerp_(x.detach().mean(0), 0.5)


@pytest.mark.parametrize("placeholder", [None, False, "unset"])
def test_a_tensor_that_replaces_a_placeholder_moves_once_for_each_batch(placeholder):
    twins = Twins(mlp(Centred(placeholder), nn.Linear(16, 16), nn.Tanh()), exact=True)
    with inject_oom(twins.model[-1], after=2) as fault:
        for seed in range(4):
            twins.step(batch_of(8, seed))
            twins.plain_step(batch_of(8, seed))
    assert fault.fired == 1
    torch.testing.assert_close(twins.model[1].mean, twins.plain[1].mean)
    assert_within_rounding(weights(twins.model), weights(twins.plain))
