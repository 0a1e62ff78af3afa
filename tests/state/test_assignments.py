"""Steps that assign to a parameter or to a tensor's `.data`, which no operator and no version counter shows."""

import copy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, logged


def max_norm(layer, _):
    layer.weight.data = torch.renorm(layer.weight.data, 2, 0, 0.3)


def decay(layer, _):
    layer.weight.data = layer.weight.data * 0.9


def running_average(layer, x):
    layer.average.data = layer.average.data.lerp(x.detach().mean(0), 0.5)


def teacher(layer, _):
    layer.frozen.data = layer.frozen.data.lerp(layer.weight.data, 0.5)


def queue(layer, _):
    layer.queue.data = torch.cat([layer.queue, layer.queue[-1:] + 1])


def new_parameter(layer, x):
    layer.frozen = nn.Parameter(layer.frozen.detach() * 0.9 + x.detach().mean())


def new_parameter_without_rows(layer, _):
    layer.frozen = nn.Parameter(layer.frozen.detach() * 0.9)


class Layer(nn.Linear):
    def __init__(self, change):
        super().__init__(8, 8)
        self.change, self.frozen = change, nn.Parameter(torch.ones(8, 8), requires_grad=False)
        self.register_buffer("average", torch.ones(8))
        self.register_buffer("queue", torch.ones(1))

    def forward(self, x):
        self.change(self, x)
        return super().forward(x) * self.average + x @ self.frozen * self.queue.mean() / 8


class Tagged(nn.Parameter):
    """A class of its own, as the weights of bitsandbytes and Geoopt have."""


def network(change, kind=nn.Parameter):
    model = nn.Sequential(*(nn.Sequential(Layer(change), nn.Tanh()) for _ in range(3)))
    for each in model.parameters():
        each.__class__ = kind
    return model


@pytest.mark.parametrize("kind", [nn.Parameter, Tagged])
@pytest.mark.parametrize("healthy_steps", [0, 1])
@pytest.mark.parametrize(
    "change", [max_norm, decay, running_average, teacher, queue, new_parameter, new_parameter_without_rows]
)
def test_the_assignment_is_made_once(change, healthy_steps, kind):
    model, batch = network(change, kind), torch.randn(16, 8)
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(healthy_steps + 2):
        plain(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    guarded = autobatch.train_step(model, torch.optim.SGD(model.parameters(), 0.1), exact=True)
    step = guarded(lambda batch: model(batch).square().mean())
    for _ in range(healthy_steps):
        step(batch)
    with inject_oom(model, phase="backward") as fault:
        step(batch)
        step(batch)
    assert (fault.fired, step.strategy) == (1, "checkpoint")
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["frozen", "an_attribute"])
def test_assigning_the_same_values_each_time_is_no_change(name):
    def copy_weight(layer, _):
        values = layer.weight.detach() * 2
        setattr(layer, name, nn.Parameter(values, requires_grad=False) if name == "frozen" else values)

    model, batch = network(copy_weight), torch.randn(16, 8)
    (plain := copy.deepcopy(model))(batch).square().mean().backward()
    step = autobatch.train_step(model)(lambda batch: model(batch).square().mean())
    with inject_oom(model, above=4) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate")
    assert_within_rounding(gradients(model), gradients(plain))
    assert_identical(model.state_dict(), plain.state_dict())


def test_a_cast_of_the_model_inside_the_step_is_no_change():
    model, batch = nn.Linear(8, 8), torch.randn(16, 8)
    (plain := copy.deepcopy(model))(batch).square().mean().backward()
    step = autobatch.train_step(model)(lambda batch: model.to("cpu", torch.float32)(batch).square().mean())
    with inject_oom(model, above=4) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate")
    assert_within_rounding(gradients(model), gradients(plain))


def test_a_parameter_that_the_first_call_makes_gets_the_whole_batchs_gradient():
    def make_once(layer, _):
        if layer.bias is None:
            layer.bias = nn.Parameter(torch.randn(8))

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    model, batch = Layer(make_once), (torch.randn(16, 8), torch.tensor([-100] * 3 + [1, 2, 3] * 4 + [4]))
    model.bias = None
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))
    torch.manual_seed(1)
    loss(plain, batch).backward()
    torch.manual_seed(1)
    with inject_oom(model, phase="backward", above=4) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate")
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.parametrize("scale", [1.0001, 2.0])
def test_a_recomputation_sees_the_weights_of_a_functional_call(scale):
    def loss(model, batch):
        weights = {name: weight * scale for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, (batch,)).std()

    model, batch = network(lambda *_: None), torch.randn(16, 8)
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))
    loss(plain, batch).backward()
    with inject_oom(model, phase="backward") as fault:
        step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    assert all(type(each) is nn.Parameter for each in model.parameters())


def test_an_optimizer_that_assigns_frees_the_old_weights():
    class Assigning(torch.optim.SGD):
        def step(self):
            old = StorageWeakRef(model.weight.untyped_storage())
            model.weight.data = model.weight.data - model.weight.grad
            freed.append(old.expired())

    model, freed = nn.Linear(8, 8), []
    autobatch.train_step(model, Assigning(model.parameters()))(lambda batch: model(batch).mean())(torch.randn(4, 8))
    assert freed == [True]


def test_a_change_in_place_to_a_trainable_weight_is_warned_of_once():
    model, batch = network(lambda layer, _: layer.weight.data.clamp_(-0.1, 0.1)), torch.randn(16, 8)
    (plain := copy.deepcopy(model))(batch).square().mean().backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch).square().mean())
    with inject_oom(model, phase="backward") as fault, logged() as log:
        step(batch)
        assert_identical(gradients(model), gradients(plain))
        step(batch)
    assert fault.fired
    assert sum("changes Sequential.0.0.weight in place" in each for each in log) == 1
