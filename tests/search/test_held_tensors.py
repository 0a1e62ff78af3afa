"""A search puts back the state that lies in an optimizer's objects, and the tensors that a step keeps in its own."""

import logging
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import autobatch
from tests.checks import assert_identical, logged, weights
from tests.guard.twins import batch_of, classify, mlp


class Factor:
    def __init__(self, weight):
        self.squares, self.history, self.last = (torch.ones_like(weight),), [], None

    def apply(self, gradient):
        self.squares[0].data.add_(gradient.square())
        self.history.append(gradient.abs().mean())
        scale, self.last = sum(self.history) + (self.last or 0), gradient.abs().max()
        return gradient / self.squares[0].sqrt() * scale


class Preconditioner:
    def __init__(self, weight):
        self.calls, self.inner = 0, SimpleNamespace(factors=[Factor(weight)])

    def apply(self, gradient):
        self.calls += 1
        return self.inner.factors[0].apply(gradient) / self.calls


class Preconditioned(torch.optim.Optimizer):
    def __init__(self, parameters, *, is_in_state):
        super().__init__(parameters, {})
        self.table = self.state if is_in_state else {}
        self.table.update({each: {"own": Preconditioner(each)} for each in self.param_groups[0]["params"]})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.table[weight]["own"].apply(weight.grad)


def deep_mlp():
    """It has more weights than the items that are followed in any container."""
    model = mlp()
    model.extend(nn.LayerNorm(3) for _ in range(130))
    return model


@pytest.mark.parametrize("is_in_state", [False, True])
@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("make", [mlp, deep_mlp])
def test_an_optimizers_objects_are_put_back(is_in_state, is_given, make):
    def trained(searches):
        torch.manual_seed(0)
        model = make()
        optimizer = Preconditioned(model.parameters(), is_in_state=is_in_state)
        hidden = iter(lambda: optimizer, None)

        def step(batch):
            classify(model, batch).backward()
            next(hidden).step()
            model.zero_grad()

        for seed in range(2):
            if searches:
                autobatch.tune(model, [batch_of(4)], step=step, optimizer=optimizer if is_given else None)
            step(batch_of(8, seed))
        return weights(model)

    assert_identical(trained(True), trained(False))


class Average:
    def __init__(self, model):
        self.model, self.updates, self.shadow = model, 0, weights(model)

    def in_place(self):
        self.updates += 1
        for shadow, weight in zip(self.shadow, weights(self.model), strict=True):
            shadow.lerp_(weight, 1 / self.updates)

    def item_by_item(self):
        self.updates += 1
        for index, weight in enumerate(weights(self.model)):
            self.shadow[index] = self.shadow[index].lerp(weight, 1 / self.updates)

    def anew(self):
        self.updates += 1
        self.shadow = [a.lerp(b, 1 / self.updates) for a, b in zip(self.shadow, weights(self.model), strict=True)]


def in_an_object(method):
    def make(model):
        average = Average(model)
        return getattr(average, method), lambda: average.shadow

    return make


def in_a_dictionary(model):
    shadow = dict(enumerate(weights(model)))

    def update():
        for index, weight in enumerate(weights(model)):
            shadow[index].data.lerp_(weight, 0.5)

    return update, lambda: shadow


def in_a_variable(model):
    centre, count = torch.zeros(3), 0

    def update():
        nonlocal centre, count
        count += 1
        centre = centre + model[2].bias.detach() / count

    return update, lambda: centre


def in_a_full_queue(model):
    queue = deque(torch.zeros(9, 3), maxlen=9)
    return lambda: queue.append(model[2].bias.detach().clone()), lambda: list(queue)


def deep_in_the_model(model):
    model.helper = SimpleNamespace(inner=SimpleNamespace(total=torch.zeros(3)))
    return lambda: model.helper.inner.total.add_(model[2].bias.detach()), lambda: model.helper.inner.total


HOLDERS = {name: in_an_object(name) for name in ("in_place", "item_by_item", "anew")}
HOLDERS |= {each.__name__: each for each in (in_a_dictionary, in_a_variable, in_a_full_queue, deep_in_the_model)}


def train_with(holder, model, *, searches, is_decorated=False):
    optimizer, (update, read) = torch.optim.SGD(model.parameters(), 0.1), holder(model)

    def step(batch):
        classify(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        update()

    step = autobatch.custom_step(model, optimizer)(step) if is_decorated else step
    with logged(logging.WARNING) as log:
        if searches:
            autobatch.tune(model, [batch_of(4)], step=step)
    for seed in range(2):
        step(batch_of(8, seed))
    return tree_leaves(read()), log


@pytest.mark.parametrize("is_decorated", [False, True])
@pytest.mark.parametrize("make", [mlp, deep_mlp])
@pytest.mark.parametrize("name", HOLDERS)
def test_tensors_that_the_step_keeps_are_put_back(name, make, is_decorated):
    results = []
    for searches in (False, True):
        torch.manual_seed(0)
        result, log = train_with(HOLDERS[name], make(), searches=searches, is_decorated=is_decorated)
        results.append(result)
    assert_identical(*results)
    assert log == []


def test_a_large_average_is_put_back():
    results = []
    for searches in (False, True):
        torch.manual_seed(0)
        model = mlp(nn.Linear(16, 2100), nn.Linear(2100, 2100), nn.Linear(2100, 16))
        results.append(train_with(HOLDERS["in_place"], model, searches=searches)[0])
    assert_identical(*results)


def test_a_log_of_the_trials_is_left_alone():
    model, scale, batches, last = mlp(), torch.ones(()), [torch.ones(2, 5)], {}

    def step(batch):
        batches.append(batch[0])
        last["inputs"] = batch[0]
        return classify(model, batch) * scale

    with logged(logging.WARNING) as log:
        autobatch.tune(model, [batch_of(4)], step=step)
    assert (len(batches[-1]), len(last["inputs"]), log) == (4, 4, [])


def counted(_):
    schedule = SimpleNamespace(global_step=0)
    return lambda: setattr(schedule, "global_step", schedule.global_step + 1), lambda: schedule.global_step


def banked(_):
    bank = torch.zeros(100, 1000)
    return lambda: bank.add_(1), lambda: int(bank[0, 0])


def shared(_):
    count = torch.zeros(()).share_memory_()
    return lambda: count.add_(1), lambda: int(count)


@pytest.mark.parametrize(("holder", "name"), [(counted, "`global_step`"), (banked, "(100, 1000)"), (shared, "()")])
def test_what_is_not_put_back_is_named(holder, name):
    (updates,), (warning,) = train_with(holder, mlp(), searches=True)
    assert updates > 2
    assert f"{name}, which it does not put back" in warning
