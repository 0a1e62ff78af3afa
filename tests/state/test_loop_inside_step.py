"""Lines of a training loop that end up inside the decorated function."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, logged, weights

# Each gives the line as a function, and a function for the tensors that it changes.


def optimizers_zero_grad(model, optimizer):
    return optimizer.zero_grad, list


def models_zero_grad(model, optimizer):
    return lambda: model.zero_grad(set_to_none=False), list


def gradient_set_to_none(model, optimizer):
    return lambda: setattr(model[1][0].weight, "grad", None), list


def scheduler(model, optimizer):
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    return schedule.step, lambda: [torch.tensor([schedule.last_epoch, *schedule.get_last_lr()])]


def learning_rate(model, optimizer):
    return lambda: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] * 0.9), list


def averaged_model(model, optimizer):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    return lambda: average.update_parameters(model), lambda: weights(average)


def teacher_that_requires_gradients(model, optimizer):
    teacher = copy.deepcopy(model)
    return lambda: teacher[0][0].weight.data.lerp_(model[0][0].weight.data, 0.5), lambda: weights(teacher)


def train(line, *, is_guarded):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.5), torch.randn(16, 8)
    run_line, changed = line(model, optimizer)

    def loss(batch):
        run_line()
        return model(batch).square().mean()

    def plain(batch):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    step = autobatch.train_step(model, optimizer, exact=True)(loss) if is_guarded else plain
    with inject_oom(model, phase="backward", after=2, times=1, above=0 if is_guarded else 16) as fault:
        for _ in range(5):
            step(batch)
    assert fault.fired == is_guarded
    return weights(model) + changed()


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "line",
    [
        optimizers_zero_grad,
        models_zero_grad,
        gradient_set_to_none,
        scheduler,
        learning_rate,
        averaged_model,
        teacher_that_requires_gradients,
    ],
)
def test_the_line_takes_effect_once_for_each_batch(line):
    with logged() as log:
        actual = train(line, is_guarded=True)
    assert_within_rounding(actual, train(line, is_guarded=False))
    assert not any("again" in each for each in log)


def test_a_tensor_that_lies_too_deep_to_be_copied_is_warned_of():
    def shadow_weights(model, _):
        shadows = {"weight": torch.zeros(8, 8)}
        return lambda: shadows["weight"].lerp_(model[0][0].weight.data, 0.5), list

    with logged() as log:
        actual = train(shadow_weights, is_guarded=True)
    assert_within_rounding(actual, train(shadow_weights, is_guarded=False))
    assert sum("changes a tensor of 256 bytes in place, and no copy" in each for each in log) == 1


def test_a_counter_is_warned_of_also_when_the_loss_does_not_add_up():
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), 0

    @autobatch.train_step(model)
    def step(batch):
        nonlocal calls
        calls += 1
        return model(batch).std()

    with inject_oom(model, phase="backward") as fault, logged() as log:
        step(torch.randn(16, 8))
    assert (fault.fired, step.strategy, calls) == (1, "chunk", 2)
    assert sum("changes `calls`" in each for each in log) == 1
