"""A step that fails before it has undone a change of its own, or after one that it makes only once."""

import copy
import functools

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, run_out_unless_checkpointed, weights
from tests.guard.twins import batch_of, classify, mlp
from tests.strategies import kinds


def scaled(factor, gradient):
    return factor * gradient


def halve(parameter):
    parameter.grad.div_(2)


class Scaler:
    def __call__(self, gradient):
        return 3 * gradient


WEIGHT_HOOKS = {
    "closure": lambda model: model[2].weight.register_hook(lambda gradient: 3 * gradient),
    "partial": lambda model: model[2].weight.register_hook(functools.partial(scaled, 3)),
    "object": lambda model: model[2].weight.register_hook(Scaler()),
    "after accumulation": lambda model: model[2].weight.register_post_accumulate_grad_hook(halve),
}
HOOKS = WEIGHT_HOOKS | {
    "forward": lambda model: model[1].register_forward_hook(lambda _, __, output: 3 * output),
    "backward": lambda model: model[1].register_full_backward_hook(lambda _, given, __: (3 * given[0],)),
    "before backward": lambda model: model[1].register_full_backward_pre_hook(lambda _, given: (3 * given[0],)),
}


def assert_trains_as_without_errors(make_function, make_model=mlp):
    """`make_function(model)` gives a step that runs its own backward pass."""
    model, plain = make_model(), make_model()
    plain.load_state_dict(model.state_dict())
    step, plain_step = autobatch.custom_step(model, exact=True)(make_function(model)), make_function(plain)
    with inject_oom(model[2]) as fault:
        for seed in range(3):
            model.zero_grad(), plain.zero_grad()
            step(batch_of(8, seed)), plain_step(batch_of(8, seed))
            assert_within_rounding(gradients(model), gradients(plain))
    assert fault.fired
    assert repr(model) == repr(plain)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_the_step_did_not_get_to_remove_does_not_run_twice(hook):
    def make_function(model):
        def function(batch):
            handle = HOOKS[hook](model)
            classify(model, batch).backward()
            handle.remove()

        return function

    assert_trains_as_without_errors(make_function)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("flag", ["attribute", "variable"])
def test_a_hook_that_is_registered_at_the_first_call_runs_once(hook, flag):
    def make_function(model):
        model.is_hooked = is_hooked = False

        def function(batch):
            nonlocal is_hooked
            if not (model.is_hooked if flag == "attribute" else is_hooked):
                HOOKS[hook](model)
            model.is_hooked = is_hooked = True
            classify(model, batch).backward()

        return function

    assert_trains_as_without_errors(make_function)


@pytest.mark.parametrize("hook", WEIGHT_HOOKS)
def test_a_hook_that_a_library_notes_on_its_weight_is_not_lost(hook):
    def make_function(model):
        def function(batch):
            if not hasattr(model[2].weight, "handle"):
                model[2].weight.handle = HOOKS[hook](model)
            classify(model, batch).backward()

        return function

    assert_trains_as_without_errors(make_function)


def with_scripted_part():
    return nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(5, 16))), nn.Tanh(), nn.Linear(16, 3))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("make_model", [mlp, with_scripted_part])
def test_a_submodule_that_was_swapped_out_comes_back(make_model):
    def make_function(model):
        def function(batch):
            original, model[1] = model[1], nn.ReLU()
            first = classify(model, batch)
            model[1] = original
            (first + classify(model, batch)).backward()

        return function

    assert_trains_as_without_errors(make_function, make_model)


def test_a_block_is_recomputed_with_the_submodules_that_it_had():
    def loss(model, batch):
        body = model.blocks[1].body
        original, body[1] = body[1], nn.ReLU()
        terms = kinds.each_token(model, batch)
        body[1] = original
        return terms.mean()

    def function(batch):
        run_out_unless_checkpointed(model)
        return loss(model, batch)

    model, batch = kinds.Net(), kinds.batch_of(rows=1)
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(function)
    step(batch)
    loss(plain, batch).backward()
    assert step.strategy == "checkpoint"
    assert_identical(gradients(model), gradients(plain))


def test_a_loss_module_that_is_made_anew_in_each_call_does_not_stop_accumulation():
    model = nn.ModuleDict({"net": mlp()})

    @autobatch.train_step(model, micro_batch_size=2, exact=True)
    def step(batch):
        model.criterion = nn.CrossEntropyLoss()
        return model.criterion(model.net(batch[0]), batch[1])

    step(batch_of(8))
    assert step.strategy == "accumulate"


SWITCHES = {
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled, False),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "autocast": (lambda: torch.is_autocast_enabled("cpu"), lambda on: torch.set_autocast_enabled("cpu", on), True),
}


@pytest.fixture(params=SWITCHES)
def switch(request):
    get, put, _ = SWITCHES[request.param]
    before = get()
    yield SWITCHES[request.param]
    put(before)


def test_a_switch_of_torch_is_put_back(switch):
    get, put, other = switch

    def make_function(model):
        def function(batch):
            before = get()
            put(other)
            teacher = model(batch[0].flip(1)).detach()
            put(before)
            (model(batch[0]) - teacher).square().mean().backward()
            assert get() != other

        return function

    assert_trains_as_without_errors(make_function)


def test_so_is_one_that_is_switched_where_the_analysis_stops(switch):
    get, put, other = switch
    model = mlp()
    plain = copy.deepcopy(model)

    def function(batch, model, optimizer):
        slopes, before = torch.autograd.grad(classify(model, batch), list(model.parameters())), get()
        for parameter, slope in zip(model.parameters(), slopes, strict=True):
            parameter.grad = slope
        put(other)
        optimizer.step()
        put(before)

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with inject_oom(model[2]) as fault:
        autobatch.custom_step(model, optimizer, exact=True)(function)(batch_of(8), model, optimizer)
    assert fault.fired
    assert get() != other
    function(batch_of(8), plain, torch.optim.SGD(plain.parameters(), 0.1))
    assert_within_rounding(weights(model), weights(plain))
