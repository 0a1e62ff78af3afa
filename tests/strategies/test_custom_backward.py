"""Rows that meet only in the backward pass: in an autograd function, a hook or torch's own kernel."""

import copy
import functools
import gc
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autobatch
from autobatch.strategies.analysis.backward import reentrant_checkpoints_inlined
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, seed_everything
from tests.rigs import referee
from tests.strategies.kinds import TOKENS, WIDTH, Block, Net, batch_of, mean

pytestmark = pytest.mark.referee


class Rewritten(torch.autograd.Function):
    @staticmethod
    def forward(context, x, rewrite):
        context.rewrite = rewrite
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.rewrite(gradient), None


class AddsLoss(torch.autograd.Function):
    """Back-propagates a further loss without returning it, as routers of experts do."""

    forward = staticmethod(lambda context, x, loss: x.view_as(x))
    backward = staticmethod(lambda context, gradient: (gradient, torch.tensor(1e-4)))


def centred(gradient):
    return gradient - gradient.mean(0)


def scaled_by(factor):
    return lambda gradient: factor * gradient


def clipped(gradient):
    return gradient * (2e-4 / gradient.norm()).clamp(max=1)


def hooked(x, hook):
    if x.requires_grad:
        x.register_hook(hook)
    return x


def with_a_hook_on_its_node(x):
    x.grad_fn.register_prehook(lambda given: (clipped(given[0]),))
    return x


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.table = nn.Embedding(TOKENS, WIDTH, scale_grad_by_freq=True)

    def forward(self, x):
        return self.function(self, x)


def net_with(function):
    return Net(lambda: Block(Layer(function)))


def positions(x):
    return torch.arange(TOKENS).expand(len(x), TOKENS)


def root(model, batch):
    return mean(model, batch).sqrt()


def strategy_for(plain, loss, share=0.4, prepare=lambda model: None):
    """Asserts the undisturbed gradient of each parameter, in that share of the memory."""
    model, batch = copy.deepcopy(plain), batch_of()
    prepare(plain), prepare(model)
    seed_everything(1)
    held = referee.live()
    wanted = referee.peak_of(lambda: loss(plain, batch).backward()) - held
    step = autobatch.train_step(model, exact=True)(functools.partial(loss, model))
    seed_everything(1)
    gc.collect()
    with referee.capacity(referee.live() + int(share * wanted)):
        step(batch)
    assert step.stats.recoveries
    for actual, expected in zip(gradients(model), gradients(plain), strict=True):
        if actual is not None or expected is not None:
            assert_within_rounding([actual], [expected], 2e-4)
    return step.strategy


MEETING = {
    "a function of all rows": lambda _, x: Rewritten.apply(x, centred),
    "a function of a weight": lambda layer, x: x * Rewritten.apply(layer.scale, torch.sign),
    "a scale by the size": lambda layer, x: x * Rewritten.apply(layer.scale, scaled_by(x.numel() ** -0.5)),
    "an added loss": lambda _, x: AddsLoss.apply(x, x.square().mean()),
    "an added loss on a weight": lambda layer, x: AddsLoss.apply(x, layer.scale.square().mean()),
    "a hook on a small branch": lambda _, x: hooked(x, clipped),
    "a hook on a derived weight": lambda layer, x: x * hooked(layer.scale * 1, lambda g: g / g.norm()),
    "a hook on a node": lambda _, x: with_a_hook_on_its_node(x * 2),
    "a function in a checkpoint": lambda _, x: checkpoint(Rewritten.apply, x, centred, use_reentrant=True),
    "a hook in a checkpoint": lambda _, x: checkpoint(lambda x: hooked(x * 2, centred) * 2, x, use_reentrant=True),
    "scale_grad_by_freq": lambda layer, x: x + layer.table(positions(x)),
}


@pytest.mark.parametrize("loss", [mean, root])
@pytest.mark.parametrize("name", MEETING)
def test_a_block_whose_backward_needs_the_whole_batch_gets_it(name, loss):
    assert strategy_for(net_with(MEETING[name]), loss) == "checkpoint"


def recorded_statistics(record, is_guarded):
    """Two steps with a hook that records the squared gradient, as for pruning or a Fisher matrix."""
    seed_everything(0)
    model, norms = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 2)), []
    model.register_buffer("small", torch.zeros(2))
    model.register_buffer("large", torch.zeros(2**15))
    model.total, model.held = 0.0, SimpleNamespace(total=0.0)
    totals = {"bias": torch.zeros(1)}
    model[1].bias.register_hook(lambda gradient: (record(model, norms, totals, gradient.square().sum()), None)[1])

    def loss(batch):
        return model(batch).square().mean()

    step = autobatch.train_step(model, exact=True)(loss) if is_guarded else lambda batch: loss(batch).backward()
    with inject_oom(model[0][0] if is_guarded else nn.Identity(), above=4) as fault:
        for batch in torch.randn(2, 16, 4):
            step(batch)
    assert bool(fault.fired) == is_guarded
    return [model.small, model.large, totals["bias"], torch.tensor([model.total, model.held.total, *norms])]


RECORDS = {
    "a buffer": lambda model, norms, totals, value: model.small.add_(value),
    "a large buffer's data": lambda model, norms, totals, value: model.large.data.add_(value),
    "an attribute": lambda model, norms, totals, value: setattr(model, "total", model.total + value.item()),
    "an object": lambda model, norms, totals, value: setattr(model.held, "total", model.held.total + value.item()),
    "a list": lambda model, norms, totals, value: norms.append(value.item()),
    "a tensor that only the hook names": lambda model, norms, totals, value: totals["bias"].add_(value),
}


@pytest.mark.parametrize("name", RECORDS)
def test_a_hook_that_records_statistics_gets_the_whole_batchs_gradient_once(name):
    assert_within_rounding(*(recorded_statistics(RECORDS[name], is_guarded) for is_guarded in (True, False)))


def test_a_hook_that_only_counts_its_calls_costs_no_accumulation():
    model, calls = nn.Linear(4, 2), [0]
    model.bias.register_hook(lambda _: calls.__setitem__(0, calls[0] + 1))
    step = autobatch.train_step(model, micro_batch_size=4)(lambda batch: model(batch).square().mean())
    step(torch.randn(16, 4))
    assert (step.strategy, calls[0] >= 4) == ("accumulate", True)


HARMLESS = {
    "a function of each element": lambda _, x: Rewritten.apply(x, torch.neg),
    "a hook on each element": lambda _, x: hooked(x, lambda gradient: 2 * gradient),
    "scale_grad_by_freq without rows": lambda layer, x: x + layer.table(torch.arange(TOKENS) // 2),
    "scale_grad_by_freq without gradients": lambda layer, x: x + torch.no_grad()(layer.table)(positions(x)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_backward_pass_that_treats_rows_apart_still_accumulates(name):
    assert strategy_for(net_with(HARMLESS[name]), mean) == "accumulate"


@pytest.mark.parametrize("method", ["register_full_backward_hook", "register_backward_hook"])
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_modules_backward_hook_sees_the_whole_batch(method):
    def prepare(model):
        getattr(model.blocks[3].body[1], method)(lambda _, given, __: (centred(given[0]),))

    assert strategy_for(Net(), mean, prepare=prepare) in ("chunk", "checkpoint")


def test_a_hook_on_a_tensor_from_inside_the_model_sees_the_whole_batch():
    def loss(model, batch):
        kept = []
        with model.blocks[3].body[1].register_forward_hook(lambda *given: kept.append(given[2])):
            result = root(model, batch)
        kept[-1].register_hook(centred)
        return result

    assert strategy_for(Net(), loss) in ("chunk", "checkpoint")


def test_a_function_before_the_first_weight_is_judged_by_the_inputs_gradient():
    model, rows = Net(), batch_of()["x"]

    def loss(x):
        return model(Rewritten.apply(x, centred)).square().mean()

    expected, actual = rows.clone().requires_grad_(), rows.clone().requires_grad_()
    loss(expected).backward()
    step = autobatch.train_step(model, micro_batch_size=8)(loss)
    step(actual)
    assert step.strategy == "chunk"
    assert_within_rounding([actual.grad], [expected.grad], 2e-5)


def checkpointing(*, use_reentrant):
    return net_with(lambda layer, x: checkpoint(lambda x: (x * layer.scale).tanh(), x, use_reentrant=use_reentrant))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("loss", "strategy"), [(mean, "accumulate"), (root, "chunk")])
def test_a_models_own_checkpoints_cost_it_no_strategy(use_reentrant, loss, strategy):
    assert strategy_for(checkpointing(use_reentrant=use_reentrant), loss) == strategy


def test_a_weights_hook_in_a_reentrant_checkpoint_is_called_once():
    def prepare(model):
        model.blocks[3].body[1].scale.register_hook(torch.sign)

    assert strategy_for(checkpointing(use_reentrant=True), root, prepare=prepare) in ("chunk", "checkpoint")


def test_other_threads_keep_their_reentrant_checkpoints():
    nodes, calls = [], []

    def run():
        output = checkpoint(torch.tanh, torch.ones(1, requires_grad=True), use_reentrant=True)
        nodes.append(type(output.grad_fn).__name__)

    with reentrant_checkpoints_inlined(lambda: calls.append(None)):
        run()
        (thread := threading.Thread(target=run)).start()
        thread.join()
    run()
    assert (nodes, len(calls)) == (["TanhBackward0", *["CheckpointFunctionBackward"] * 2], 1)


def unfreeze(model):
    model.requires_grad_(True)


def add_a_weights_hook(model):
    model.head.weight.register_hook(torch.sign)


def add_a_modules_hook(model):
    model.blocks[7].body[0].register_full_backward_pre_hook(lambda _, given: (centred(given[0]),))


@pytest.mark.parametrize("change", [unfreeze, add_a_weights_hook, add_a_modules_hook])
def test_backward_code_that_comes_into_play_after_the_analysis_is_found(change):
    plain = Net()
    plain.blocks[0] = Block(Layer(MEETING["a function of all rows"]))
    plain.blocks[0].requires_grad_(False)
    model, batch = copy.deepcopy(plain), batch_of()
    step = autobatch.train_step(model, micro_batch_size=8)(functools.partial(mean, model))
    step(batch)
    assert step.strategy == "accumulate"
    model.zero_grad()
    change(model), change(plain)
    step(batch)
    mean(plain, batch).backward()
    assert_within_rounding(gradients(model), gradients(plain), 2e-5)
