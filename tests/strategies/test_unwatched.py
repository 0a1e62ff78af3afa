"""Later micro-batches are watched only where a denominator is read, and still get the whole batch's gradient."""

from contextlib import nullcontext, suppress
from queue import SimpleQueue

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.strategies.unwatched import except_in
from autobatch.torch_internals import OperatorMode, name_of_operator
from tests.checks import gradients


def is_watched():
    return torch.utils._python_dispatch._get_current_dispatch_mode() is not None


def masked_mean(scores, labels):
    return F.cross_entropy(scores, labels)


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, labels=None):
        scores = self.linear(x)
        return scores if labels is None else masked_mean(scores, labels)


class Refuses(nn.Module):
    def forward(self, x):
        x.neg()
        raise NotImplementedError


def outside(model, x, labels):
    return masked_mean(model(x), labels)


def inside(model, x, labels):
    return model(x, labels)


def in_one_of_two_calls(model, x, labels):
    return model(model(x) @ torch.ones(3, 4), labels)


def in_a_hook(model, x, labels):
    with model.register_forward_hook(lambda module, args, output: masked_mean(output, labels)):
        return model(x)


def after_a_caught_error(model, x, labels):
    with suppress(NotImplementedError):
        model.refuses(x)
    return outside(model, x, labels)


def under_another_mode(model, x, labels):
    with OperatorMode(lambda operator, args, kwargs: operator(*args, **kwargs)):
        scores = model(x)
    return masked_mean(scores, labels)


def in_a_checkpoint(model, x, labels):
    return masked_mean(torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False), labels)


def pair_of_models():
    torch.manual_seed(0)
    models = Body(), Body()
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        model.refuses = Refuses()
    return *models, (torch.randn(8, 4), torch.tensor([0, 1, -100, 2, -100, -100, 1, -100]))


@pytest.mark.parametrize(
    "loss", [outside, inside, in_one_of_two_calls, in_a_hook, after_a_caught_error, under_another_mode, in_a_checkpoint]
)
def test_denominators_are_read_wherever_they_are(loss):
    plain, model, batch = pair_of_models()
    loss(plain, *batch).backward()
    step = autobatch.train_step(model, micro_batch_size=2, exact=True)(lambda batch: loss(model, *batch))
    step(batch)
    assert (step.strategy, step.micro_batch_size) == ("accumulate", 2)
    torch.testing.assert_close(gradients(model), gradients(plain))
    assert not is_watched()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("loss", [outside, inside])
def test_only_the_first_micro_batch_of_a_shape_is_watched_inside_the_layers(loss, monkeypatch):
    _, model, batch = pair_of_models()
    step = autobatch.train_step(model, micro_batch_size=2)(lambda batch: loss(model, *batch))
    seen = []
    monkeypatch.setattr(F, "linear", lambda *args: (seen.append(is_watched()), torch.ops.aten.linear(*args))[1])
    step(batch)
    seen.clear()
    step(batch)
    assert seen == [True, False, False, False]


def test_a_further_mean_in_a_later_micro_batch_is_not_taken_for_the_loss():
    plain, model, batch = pair_of_models()
    outside(plain, *batch).backward()
    is_due = SimpleQueue()

    def loss(batch):
        scores = model(batch[0])
        if not is_due.empty() and is_due.get():
            masked_mean(scores.detach(), torch.zeros_like(batch[1]))
        return masked_mean(scores, batch[1])

    step = autobatch.train_step(model, micro_batch_size=2, exact=True)(loss)
    step(batch)
    model.zero_grad()
    is_due.put(False)
    is_due.put(True)
    step(batch)
    assert is_due.empty()
    torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_the_mode_is_left_however_a_module_ends(error):
    class Recursive(nn.Module):
        def forward(self, x, depth):
            if not depth and error:
                raise error
            return self(x.sin(), depth - 1).cos() if depth else x

    def run(operator, args, kwargs):
        seen.append(name_of_operator(operator))
        return operator(*args, **kwargs)

    seen, module, x = [], Recursive(), torch.ones(2)
    with pytest.raises(error) if error else nullcontext(), except_in([module], OperatorMode(run)):
        module(x.exp(), 2).neg()
    assert seen == (["exp"] if error else ["exp", "neg"])
    assert not is_watched()
