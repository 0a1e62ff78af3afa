"""Objects whose `==` raises, because it compares the tensors or arrays in them."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.strategies.errors import NotExact
from autobatch.strategies.joining import Joiner, Rule
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.guard.twins import batch_of, mlp

each_form = pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy])


@each_form
def test_a_step_may_return_one_for_each_row(form):
    model, (inputs, _) = mlp(), batch_of(8)
    step = autobatch.infer_step(model)(lambda rows: [SimpleNamespace(scores=form(each)) for each in model(rows)])
    with inject_oom(model[2], above=4) as fault:
        results = step(inputs)
    assert (fault.fired > 0, step.stats.inexact_steps) == (True, 0)
    torch.testing.assert_close(torch.stack([torch.as_tensor(each.scores) for each in results]), model(inputs))


@each_form
def test_the_first_micro_batchs_does_not_stand_for_all(form):
    outputs = [SimpleNamespace(scores=form(each)) for each in torch.eye(2)]
    with pytest.raises(NotExact, match="differs between micro-batches"):
        Joiner([4, 4], [{}, {}]).join(outputs, Rule("same"))


@each_form
def test_a_module_may_keep_one(form):
    class Logged(nn.Sequential):
        def forward(self, inputs):
            scores = super().forward(inputs)
            self.last = SimpleNamespace(scores=form(scores.detach()))
            return scores

    model, (inputs, labels) = Logged(mlp()), batch_of(8)
    F.cross_entropy(model(inputs), labels).backward()
    expected, last = gradients(model), model.last
    model.zero_grad()
    step = autobatch.train_step(model, exact=True)(lambda batch: F.cross_entropy(model(batch[0]), batch[1]))
    with inject_oom(model[0][2], above=4) as fault:
        step((inputs, labels))
    assert fault.fired
    assert_within_rounding(gradients(model), expected)
    torch.testing.assert_close(model.last.scores, last.scores)
