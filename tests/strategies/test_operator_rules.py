"""Operators that mix rows in only some of their uses. The rules must see it where comparing two rows does not."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.strategies.analysis import judge
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.distributed.wrapping import Unit

TABLE = torch.linspace(-1, 1, 64).view(16, 4)


def attention_with_shared_heads(y, labels):
    keys = TABLE.view(1, 2, 8, 4)
    queries = torch.stack([y, -y], 1).view(1, -1, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, keys, enable_gqa=True).square().mean()


def written(tensor, view_of, values):
    view_of(tensor := tensor.clone()).copy_(values)
    return tensor


MIXING = {
    "index_fill": lambda y, labels: y.index_fill(1, y.argmax(1) % 3, 0.0).square().mean(),
    "scatter with a shared index": lambda y, labels: y.scatter(1, torch.tensor([[2]]), 0.0).square().mean(),
    "scatter from a shared source": lambda y, labels: y.scatter_add(1, labels[:, None], TABLE).square().mean(),
    "addmv": lambda y, labels: torch.addmv(y.sum(0), TABLE[:4], TABLE[0]).sum(),
    "baddbmm": lambda y, labels: torch.baddbmm(y.sum(0), TABLE[None, :4], TABLE[None, :4]).sum(),
    "attention": attention_with_shared_heads,
    "a shift by the number of rows": lambda y, labels: (y.roll(len(y), 1) * TABLE[0]).mean(),
    "a slice from the number of rows": lambda y, labels: (y * TABLE[len(y) - 1 : len(y)]).mean(),
    "a range from the number of rows": lambda y, labels: (y * torch.arange(len(y), len(y) + 4)).mean(),
    "repeat_interleave": lambda y, labels: (y.flatten() * TABLE[0].repeat_interleave(len(y))).mean(),
    "a count as a truth value": lambda y, labels: y.sum() / (labels + 1).sum().bool(),
    "every other row": lambda y, labels: y[1::2].square().mean(),
    "a stride that drifts through the rows": lambda y, labels: y.flatten()[1::5].square().mean(),
    "zeros across rows": lambda y, labels: ((z := y.clone()).view(4, -1)[:2].zero_(), z)[1].square().mean(),
    "a diagonal along the rows": lambda y, labels: y.repeat(1, 4).diagonal().square().mean(),
    "as_strided": lambda y, labels: ((total := y.sum(1, keepdim=True)) * total.as_strided(total.shape, (0, 1))).mean(),
    "a write in another order": lambda y, labels: (
        written(y.repeat(2, 1), lambda both: both[:, :2], y.repeat_interleave(2, 0)[:, 2:]).prod(1).mean()
    ),
    "the same into zeros": lambda y, labels: (
        written(torch.zeros(2 * len(y), 4), lambda both: both[:, :2], y.repeat(2, 1)[:, 2:]) * y.repeat_interleave(2, 0)
    ).mean(),
    "a write across rows": lambda y, labels: written(y, lambda y: y.view(4, -1)[:2], y.T[2:]).square().mean(),
}
APART = {
    "index_fill": lambda y, labels: y.index_fill(1, torch.tensor([2]), 0.0).square().mean(),
    "scatter": lambda y, labels: y.scatter(1, labels[:, None], 0.0).square().mean(),
    "scatter_add": lambda y, labels: y.scatter_add(1, labels[:, None], y[:, :1]).square().mean(),
    "expand and flatten": lambda y, labels: (y.flatten() * TABLE[0].expand(len(y), 4).flatten()).mean(),
    "the same, time first": lambda y, labels: (y.T.flatten() * TABLE[0].repeat_interleave(len(y))).mean(),
    "ones in any shape": lambda y, labels: (y.T * torch.ones(y.numel()).view(4, -1)).mean(),
    "a write in the same order": lambda y, labels: (
        written(y.repeat(2, 1), lambda both: both[:, :2], y.repeat(2, 1)[:, 2:]).prod(1).mean()
    ),
    "a write to every other place": lambda y, labels: (
        written(torch.zeros(2 * len(y), 4), lambda both: both[1::2], y) * y.repeat_interleave(2, 0)
    ).mean(),
    "every other element": lambda y, labels: (y.flatten()[::2] * y.flatten()[1::2]).mean(),
    "each row's diagonal": lambda y, labels: y.view(-1, 2, 2).diagonal(dim1=-2, dim2=-1).square().mean(),
    "pooling with channels last": lambda y, labels: F.adaptive_avg_pool2d(
        (y[:, :, None, None] * TABLE[:4]).contiguous(memory_format=torch.channels_last), 1
    ).mean(),
    "mv": lambda y, labels: torch.mv(TABLE, y.sum(0)).sum(),
}


def strategy_for(loss):
    """Also checks the loss and the gradients."""
    plain, batch = copy.deepcopy(model := Unit(4)), (torch.randn(16, 4), torch.arange(16) // 6)
    (expected := loss(plain(batch[0]), batch[1])).backward()
    step = autobatch.train_step(model)(lambda batch: loss(model(batch[0]), batch[1]))
    with mock.patch.object(judge, "compare_with_parts", return_value=None), inject_oom(model.up, above=4) as fault:
        actual = step(batch)
    assert fault.fired
    assert_within_rounding([actual, *gradients(model)], [expected.detach(), *gradients(plain)])
    return step.strategy


@pytest.mark.parametrize("loss", MIXING.values(), ids=MIXING)
def test_a_use_that_mixes_rows_is_not_accumulated(loss):
    assert strategy_for(loss) == "chunk"


@pytest.mark.parametrize("loss", APART.values(), ids=APART)
def test_a_use_that_keeps_them_apart_is(loss):
    assert strategy_for(loss) == "accumulate"


@pytest.mark.parametrize(
    ("function", "strategy"),
    [
        (lambda y: y.amax(0).max(0).indices, "chunk"),
        (lambda y: y.amax(0).max(0).values, "accumulate"),
        (lambda y: y.T.squeeze(1), "accumulate"),
        (lambda y: y.squeeze((0, 1)), "accumulate"),
        (lambda y: y.round().chalf(), "accumulate"),
    ],
    ids=["the place of a maximum", "its value", "squeeze", "squeeze of several", "complex numbers"],
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_outputs(function, strategy):
    model, batch = nn.Sequential(Unit(4), nn.Identity()), torch.randn(17, 4)
    batch[5, 0], batch[16, 3] = 20, 10
    step = autobatch.infer_step(model)(lambda batch: function(model(batch)))
    with inject_oom(model[0].up, above=3) as fault:
        output = step(batch)
    assert (bool(fault.fired), step.strategy) == (True, strategy)
    torch.testing.assert_close(output, function(model(batch)))


@pytest.mark.parametrize("row", [1, 9, 15])
def test_masked_scatter_must_use_up_its_source_in_every_micro_batch(row):
    model, mask = nn.Sequential(Unit(4)), torch.ones(17, 4, dtype=torch.bool)
    batch, mask[row, 0] = torch.randn(17, 4), False
    step = autobatch.infer_step(model)(lambda batch: batch[0].masked_scatter(batch[1], model(batch[0])))
    with inject_oom(model[0].up, above=4) as fault:
        output = step((batch, mask))
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    torch.testing.assert_close(output, batch.masked_scatter(mask, model(batch)))
