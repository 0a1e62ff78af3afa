"""A model that changes a tensor which backward needs is refused, as in plain torch, whichever strategy runs it."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import autobatch
from autobatch.testing import inject_oom, memory_limit
from tests.checks import assert_identical, assert_within_rounding, gradients

REFUSAL = "modified by an inplace operation"


class Block(nn.Module):
    def __init__(self, end, *, has_norm=False, width=8):
        super().__init__()
        self.norm = nn.BatchNorm1d(8) if has_norm else nn.Identity()
        self.up, self.down, self.end = nn.Linear(8, width), nn.Linear(width, 8), end

    def forward(self, x):
        return self.end(self.down(self.up(self.norm(x)).tanh()), x)


def changes_what_backward_needs(y, x):
    return y.sigmoid().add_(x).tanh()


def changes_what_nothing_saved(y, x):
    return y.add_(x).relu_()


def changes_what_backward_does_not_reach(y, x):
    unused = y.square()
    return y.add_(x).tanh() + unused.detach()


def mean(model, x):
    return model(x).square().mean()


def root_of_mean(model, x):
    return mean(model, x).sqrt()


def blocks(end, **options):
    return nn.Sequential(*(Block(end, **options) for _ in range(8)))


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize(("loss", "has_norm"), [(mean, False), (root_of_mean, False), (mean, True)])
def test_a_batch_that_never_fits_whole_is_not_trained_on_wrong_gradients(loss, has_norm, is_exact):
    model, x = blocks(changes_what_backward_needs, has_norm=has_norm, width=512), torch.randn(2048, 8)
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss(copy.deepcopy(model), x).backward()
    weights = copy.deepcopy(list(model.parameters()))
    step = autobatch.train_step(model, torch.optim.SGD(model.parameters(), 1), exact=is_exact)(partial(loss, model))
    with memory_limit("24MiB"), pytest.raises(Exception, match=REFUSAL) as caught:
        step(x)
    assert step.stats.recoveries
    assert isinstance(caught.value, autobatch.NothingFitsError) == is_exact
    assert_identical(list(model.parameters()), weights)


@pytest.mark.parametrize("end", [changes_what_nothing_saved, changes_what_backward_does_not_reach])
@pytest.mark.parametrize(("has_norm", "strategy"), [(False, "chunk"), (True, "checkpoint")])
def test_changes_that_plain_torch_allows_cost_no_strategy(end, has_norm, strategy):
    model, x = blocks(end, has_norm=has_norm), torch.randn(16, 8)
    root_of_mean(plain := copy.deepcopy(model), x).backward()
    step = autobatch.train_step(model, exact=True)(partial(root_of_mean, model))
    with inject_oom(model[0], phase="backward") as fault:
        step(x)
    assert fault.fired
    assert step.strategy == strategy
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    "remedy",
    [autobatch.checkpoint_activations, lambda _: autobatch.offload_activations()],
    ids=["checkpoint", "offload"],
)
def test_a_remedy_by_hand_keeps_the_check(remedy):
    model = blocks(changes_what_backward_needs)
    with remedy(model), pytest.raises(RuntimeError, match=REFUSAL):
        mean(model, torch.randn(4, 8)).backward()


def test_offloading_refuses_a_weight_that_was_updated_before_backward():
    model = blocks(changes_what_nothing_saved)
    with autobatch.offload_activations():
        loss = mean(model, torch.randn(4, 8))
    nn.init.ones_(model[1].up.weight)
    with pytest.raises(RuntimeError, match=REFUSAL):
        loss.backward()


def test_a_selective_checkpoint_inside_a_block_does_not_take_the_check_for_a_users_hook():
    def end(y, x):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
        return checkpoint(lambda y: (y * x).tanh(), y, use_reentrant=False, context_fn=contexts)

    model, x = blocks(end), torch.randn(4, 8)
    mean(plain := copy.deepcopy(model), x).backward()
    with autobatch.checkpoint_activations(model), warnings.catch_warnings():
        warnings.simplefilter("error")
        mean(model, x).backward()
    assert_identical(gradients(model), gradients(plain))
