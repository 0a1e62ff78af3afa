"""Steps that always work a term out, and come to use it only after they were analysed."""

import copy

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients


def added_later(y, is_late):
    main, extra = y.square().mean(), y.std()
    return main + (extra if is_late else 0)


def terms_by_name(y, is_late):
    terms = {"main": y.square().mean(), "extra": y.abs().sum() / 10}
    return sum(terms[name] for name in ["main", "extra"][: 1 + is_late])


def another_denominator(y, is_late):
    terms = y.square().mean(), y[y > 0].mean()
    return terms[is_late]


def also_returned(y, is_late):
    terms = y.square().mean(), y.square().sum()
    return terms[is_late], terms[1].detach()


def another_target(y, is_late):
    targets = y.detach().sin(), y.detach().flip(0).clone()
    return (y - targets[is_late]).square().mean()


def network(*layers):
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), *layers)


def strategies_for(model, loss):
    """Before and after the change. Also checks the gradients."""
    plain, seen = copy.deepcopy(model), []
    step = autobatch.train_step(model, exact=True)(lambda batch, is_late: loss(model, batch, is_late))
    with inject_oom(model[0][0], above=4) as fault:
        for batch, is_late in zip(torch.randn(3, 16, 4), (False, False, True), strict=True):
            output = loss(plain, batch, is_late)
            (output[0] if isinstance(output, tuple) else output).backward()
            step(batch, is_late)
            seen.append(step.strategy)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    return seen[1:]


@pytest.mark.parametrize(
    ("loss", "later"),
    [
        (added_later, "chunk"),
        (terms_by_name, "chunk"),
        (another_target, "chunk"),
        (another_denominator, "accumulate"),
        (also_returned, "accumulate"),
    ],
)
def test_the_step_is_analysed_again(loss, later):
    assert strategies_for(network(), lambda model, batch, is_late: loss(model(batch), is_late)) == ["accumulate", later]


class Centring(nn.Module):
    is_on = False

    def forward(self, y):
        return (y, y - y.mean(0))[self.is_on]


def test_a_chunked_module_is_analysed_again():
    model, batch = network(Centring()), torch.randn(16, 4)
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: model(batch).std())
    with inject_oom(model[0][0], above=4) as fault:
        for is_on in (False, True):
            plain[1].is_on = model[1].is_on = is_on
            plain(batch).std().backward()
            step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    assert_within_rounding(gradients(model), gradients(plain))


def test_a_module_with_an_unused_result_is_chunked_in_each_of_its_calls():
    model, batch = network(Centring(), nn.Linear(4, 4)), torch.randn(16, 4)

    def loss(model, batch):
        return (model(batch) * model(-batch)).std()

    loss(plain := copy.deepcopy(model), batch).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))
    with inject_oom(model[2], above=4) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    assert_within_rounding(gradients(model), gradients(plain))


def test_an_inference_step_is_analysed_again():
    model, batch = network(), torch.randn(16, 4)

    def predict(batch, is_late):
        y = model(batch)
        return (y, y - y.mean(0))[is_late]

    expected, step = predict(batch, True).detach(), autobatch.infer_step(model, exact=True)(predict)
    with inject_oom(model[0][0], above=4) as fault:
        step(batch, False)
        assert step.strategy == "accumulate"
        assert_within_rounding([step(batch, True)], [expected])
    assert fault.fired
