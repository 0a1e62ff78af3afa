"""`torch.cond`, its kin and `flex_attention`, which compile the functions that they are given."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention
from torch.utils.data import DataLoader

import autobatch
from autobatch.recovery.compilation import uncompiled
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.distributed.wrapping import Unit


class Branch(Unit):
    def forward(self, x):
        return torch.cond(x.std() > 0, lambda x: Unit.forward(self, x), lambda x: x.cos(), (x,))


class Attention(Unit):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.bias = nn.Parameter(torch.randn(2))

    def forward(self, x):
        heads = super().forward(x).view(-1, 1, 2, 2)
        output = flex_attention.flex_attention(heads, heads, heads, lambda score, b, h, q, k: score + self.bias[k])
        return output.reshape(-1, 4)


@pytest.fixture(params=[Branch, Attention])
def model(request, monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses backward on a CPU
    return nn.Sequential(Unit(4, extra=508), request.param(4, extra=508), Unit(4, extra=508))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_recovery(model):
    plain, batch = copy.deepcopy(model), torch.randn(32, 4)
    plain(batch).square().mean().backward()
    step = autobatch.train_step(model)(lambda batch: model(batch).square().mean())
    with inject_oom(model[2].up) as fault:
        step(batch)
    assert (fault.fired, step.strategy) == (1, "chunk")
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_search(model):
    loader = DataLoader(torch.randn(64, 4))
    options = {"max_batch_size": 64, "memory_limit": "1GiB"}
    assert autobatch.find_batch_size(model, loader, step=lambda batch: model(batch).sum(), **options) == 64


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_users_word_is_checked_with_gradients_and_stands(model):
    model.register_buffer("unused", torch.zeros(1))
    step = autobatch.train_step(model, weight="rows", micro_batch_size=8)(lambda batch: model(batch).square().mean())
    step(torch.randn(32, 4))
    assert (step.strategy, step.stats.inexact_steps) == ("accumulate", 0)


def test_a_branch_that_reads_the_batch_from_its_closure():
    def scaled(batch):
        scale = torch.cond(torch.tensor(True), lambda: batch.abs().max(), lambda: batch.abs().min(), ())
        return model(batch) / scale

    model, batch = Unit(4), torch.ones(32, 4)
    batch[20] = 2  # the rows that the analysis compares are alike
    step = autobatch.infer_step(model)(scaled)
    with inject_oom(model.up, above=8) as fault:
        output = step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    assert_within_rounding([output], [scaled(batch).detach()])


def test_what_the_user_compiles_meanwhile_is_as_torch_made_it():
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with uncompiled():
        compiled = torch.compile(lambda x: x.sin(), backend=backend)
        compiled(torch.ones(2))
    assert (graphs, torch.compile) == ([], compile_)
    compiled(torch.ones(2))
    assert len(graphs) == 1
