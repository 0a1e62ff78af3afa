"""Steps that use `torch.func` or forward-mode differentiation, around the model or inside it."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vmap

import autobatch
from autobatch.testing import inject_oom, memory_limit
from tests.checks import assert_within_rounding, gradients, logged
from tests.distributed.wrapping import Unit


def network(block=Unit):
    return nn.Sequential(*(block(4, extra=508) for _ in range(4)))


def dual(model, x):
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(1)))))


def gradient_of_each_row(model, x):
    of_one = grad(lambda weights, row: functional_call(model, weights, row).square().sum())
    return vmap(of_one, (None, 0))(dict(model.named_parameters()), x)["0.down.bias"]


TRANSFORMS = {
    "jvp": lambda model, x: sum(jvp(model, (x,), (x.flip(1),))),
    "dual": dual,
    "vmap": lambda model, x: vmap(model)(torch.stack([x, 2 * x])).sum(0),
    "grad": lambda model, x: grad(lambda x: model(x).square().sum())(x),
    "jacrev": lambda model, x: vmap(jacrev(model))(x).sum(1),
    "jacfwd": lambda model, x: vmap(jacfwd(model))(x).sum(1),
    "the gradient of each row": gradient_of_each_row,
}


def trained(model, loss, shortage, **options):
    """Returns the guarded step, its gradients and the undisturbed ones."""
    plain, batch = copy.deepcopy(model), torch.randn(256, 4)
    loss(plain, batch).backward()
    step = autobatch.train_step(model, **options)(lambda batch: loss(model, batch))
    with shortage as fault:
        step(batch)
    assert fault.fired
    return step, gradients(model), gradients(plain)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_mean_over_rows_is_accumulated(transform):
    step, *both = trained(network(), lambda model, x: transform(model, x).square().mean(), memory_limit("3MiB"))
    assert step.strategy == "accumulate"
    assert_within_rounding(*both)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_only_what_runs_outside_a_transform_is_recomputed(transform):
    model = network()
    step, *both = trained(
        model, lambda model, x: (model(x) + transform(model, x)).std(), inject_oom(model[0].up), exact=True
    )
    assert step.strategy in ("chunk", "checkpoint")
    assert_within_rounding(*both)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_model_that_the_user_checkpoints(transform):
    plain, batch = copy.deepcopy(model := network()), torch.randn(8, 4)
    with autobatch.checkpoint_activations(model):
        for each in (model, plain):
            transform(each, batch).square().mean().backward()
    assert_within_rounding(gradients(model), gradients(plain))


class Force(Unit):
    def forward(self, x):
        return x + grad(lambda x: Unit.forward(self, x).sum())(x)


def test_blocks_that_refuse_saved_tensor_hooks_get_the_last_resort():
    with logged() as log:
        step, *_ = trained(network(Force), lambda model, x: model(x).std(), memory_limit("3MiB"))
    assert (step.strategy, any("checkpoint does not suit" in line for line in log)) == ("inexact", True)


def test_a_gradient_of_a_mean_over_rows_is_not_accumulated():
    def loss(model, x):
        return grad(lambda x: model(x).square().mean())(x).square().sum()

    with pytest.raises(autobatch.NothingFitsError, match="statistic of the whole batch"):
        trained(network(), loss, memory_limit("3MiB"), exact=True)
