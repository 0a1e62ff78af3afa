"""A recomputation that gives another output than the forward pass is refused, whatever the cause."""

import math
import threading
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.strategies.samples import OutputSamples
from tests.checks import assert_identical, gradients, oom


class Block(nn.Module):
    temperature = 1.0

    def __init__(self, read):
        super().__init__()
        self.first, self.second, self.read = nn.Linear(4, 8), nn.Linear(8, 4), read

    def forward(self, x):
        return x + self.second((self.first(x) / self.read()).tanh())


class Net(nn.Module):
    def __init__(self, read):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Block(read), Block(read))

    def forward(self, x):
        return self.blocks(x)


@pytest.fixture(params=["class attribute", "thread-local", "nested object"])
def holder(request, monkeypatch):
    """A function that gives the object whose `temperature` the blocks read."""
    monkeypatch.setattr(Block, "temperature", 1.0)
    local, config = threading.local(), SimpleNamespace(model=SimpleNamespace(attention=SimpleNamespace()))
    holders = {"class attribute": lambda: Block, "thread-local": lambda: local}
    return holders.get(request.param, lambda: config.model.attention)


def two_views(model, holder, second_temperature):
    def loss(batch):
        holder().temperature = 1.0
        first = model(batch)
        holder().temperature = second_temperature
        return (first @ model(batch.flip(1)).T).logsumexp(1).mean()

    return loss


def guarded(model, loss, strategy, **keywords):
    """A step that runs out of memory until the strategy is in use."""

    def refuse_more_than_four_rows(module, args):
        if len(args[0]) > 4:
            raise oom()

    def checkpointed_loss(batch):
        is_chunked, is_checkpointed = ("forward" in vars(module) for module in (model, model.blocks[0]))
        if len(batch) > 4 and (is_chunked or not is_checkpointed):
            raise oom()
        return loss(batch)

    if strategy == "chunk":
        model.blocks[0].first.register_forward_pre_hook(refuse_more_than_four_rows)
    return autobatch.train_step(model, **keywords)(loss if strategy == "chunk" else checkpointed_loss)


@pytest.mark.parametrize("strategy", ["chunk", "checkpoint"])
def test_state_that_does_not_change_gives_the_plain_gradient(holder, strategy):
    plain, model = (Net(lambda: holder().temperature) for _ in range(2))
    batch = torch.randn(8, 4)
    two_views(plain, holder, 1.0)(batch).backward()
    step = guarded(model, two_views(model, holder, 1.0), strategy, exact=True)
    step(batch)
    assert step.strategy == strategy
    torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("strategy", ["chunk", "checkpoint"])
def test_state_that_cannot_be_put_back_is_refused(holder, strategy):
    model = Net(lambda: holder().temperature)
    step = guarded(model, two_views(model, holder, 0.5), strategy, exact=True)
    with pytest.raises(autobatch.NothingFitsError, match="gives another output when it is run again"):
        step(torch.randn(8, 4))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_last_resort_says_why_recomputing_was_given_up(holder, caplog):
    model = Net(lambda: holder().temperature)
    step = guarded(model, two_views(model, holder, 0.5), "checkpoint")
    step(torch.randn(8, 4))
    assert (step.strategy, step.stats.inexact_steps) == ("inexact", 1)
    assert "gives another output" in next(text for text in caplog.messages if text.startswith("Inexact step"))


def test_a_kernel_that_rounds_differently_each_time_is_recomputed():
    calls = count()
    plain, model = Net(lambda: 1.0), Net(lambda: 1 + 1e-6 * (next(calls) % 3))
    batch = torch.randn(8, 4)
    two_views(plain, SimpleNamespace, 1.0)(batch).backward()
    step = guarded(model, two_views(model, SimpleNamespace, 1.0), "checkpoint", exact=True)
    step(batch)
    assert step.strategy == "checkpoint"
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-4)


def test_an_output_that_is_changed_in_place_afterwards_is_recomputed():
    plain, model = Net(lambda: 1.0), Net(lambda: 1.0)
    batch = torch.randn(8, 4)
    plain(batch).mul_(3).std().backward()
    step = guarded(model, lambda batch: model(batch).mul_(3).std(), "checkpoint", exact=True)
    step(batch)
    assert step.strategy == "checkpoint"
    assert_identical(gradients(model), gradients(plain))


@pytest.mark.parametrize("shape", [(), (1,), (100_000,), (3, 1000), (64, 64, 64), (2,) * 12, (1, 5, 1, 300)])
def test_a_sample_is_small_and_shows_a_change(shape):
    output = torch.rand(shape) + 1
    samples = OutputSamples({"hidden": output}, [])
    assert samples._samples[0].untyped_storage().nbytes() <= 256 * 4
    assert not samples.differ_from({"hidden": output.clone()})
    assert samples.differ_from({"hidden": output * 1.01})


def test_the_tolerance_is_that_of_the_coarsest_precision():
    output = torch.ones(4)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = OutputSamples(output, [])
    for samples in (under_autocast, OutputSamples(output, [torch.bfloat16, torch.int8])):
        assert not samples.differ_from(output * 1.01)
        assert samples.differ_from(output * 1.1)


def test_overflows_and_outputs_that_cannot_be_sampled_are_no_difference():
    output = [
        torch.tensor([1.0, math.inf, math.nan]),
        torch.empty(0, 3),
        torch.eye(2).to_sparse(),
        torch.arange(3),
        None,
    ]
    assert not OutputSamples(output, []).differ_from(output)
    assert OutputSamples(output, []).differ_from(output[1:])
