"""Losses that use a count made in Python, on batches in which few rows count."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.guard import analyses
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.guard.twins import batch_of, mlp

COUNTS = {
    "item": lambda batch: batch["is_positive"].sum().item(),
    "tolist": lambda batch: sum(batch["is_positive"].tolist()),
    "numpy": lambda batch: int(batch["is_positive"].numpy().sum()),
    "nonzero": lambda batch: len(batch["is_positive"].nonzero()),
    "a mask": lambda batch: len(batch["inputs"][batch["is_positive"]]),
    "distinct values": lambda batch: len(batch["is_positive"].cumsum(0).unique()) - 1,
    "strings": lambda batch: batch["names"].count("positive"),
}
LOSSES = {
    "a clamped divisor": lambda losses, count: losses.sum() / max(count, 1),
    "a smoothed divisor": lambda losses, count: losses.sum() / (count + 1),
    "a divisor in a tensor": lambda losses, count: losses.sum() / torch.tensor(count + 1.0),
    "a factor": lambda losses, count: losses.mean() * (1 + count),
}
POSITIVES = {
    "the same number in each micro-batch": [3, 5, 11, 13, 19, 21, 27, 29],
    "none in some micro-batches": [0, 1, 2, 29, 30, 31],
}


def batch_with(positives, has_names):
    inputs, targets = batch_of(32)
    batch = {"inputs": inputs, "targets": targets, "is_positive": torch.tensor([i in positives for i in range(32)])}
    return batch | ({"names": ["positive" if i in positives else "other" for i in range(32)]} if has_names else {})


@pytest.mark.parametrize("positives", POSITIVES.values(), ids=POSITIVES)
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("name", COUNTS)
def test_the_count_is_the_whole_batchs(name, loss, positives):
    def function(model, batch):
        losses = F.cross_entropy(model(batch["inputs"]), batch["targets"], reduction="none")
        return loss(losses, count := COUNTS[name](batch)), count

    model, batch = mlp(), batch_with(positives, has_names=name == "strings")
    expected, count = function(plain := copy.deepcopy(model), batch)
    expected.backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: function(model, batch)[: 1 + (name == "item")])
    with inject_oom(model[0], above=8) as fault:
        _, *extras = step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    assert extras == [count] * (name == "item")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, inputs, is_positive):
        return self.body(inputs) / (len(inputs[is_positive]) + 1)


def test_a_module_that_counts_is_not_chunked():
    model, batch = Counting(), batch_with(POSITIVES["the same number in each micro-batch"], has_names=False)
    (plain := copy.deepcopy(model))(batch["inputs"], batch["is_positive"]).std().backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch["inputs"], batch["is_positive"]).std())
    with inject_oom(model.body[0], above=8) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.parametrize("most_rows", [1, 8])
def test_a_scheduled_number_costs_one_more_analysis(most_rows):
    @autobatch.train_step(model := mlp())
    def step(batch, weight):
        return weight * F.cross_entropy(model(batch["inputs"]), batch["targets"], reduction="sum") / len(batch["names"])

    with (
        inject_oom(model[0], above=most_rows),
        mock.patch.object(analyses, "analyse", wraps=analyses.analyse) as analyse,
    ):
        for weight in (0.1, 0.2, 0.3, 0.4):
            step(batch_with([], has_names=True), weight)
            assert step.strategy == "accumulate"
    assert analyse.call_count == 2


DIVISORS = {
    "the longest row, from a list": lambda batch: len(batch["lengths"]) * max(batch["lengths"]),
    "the longest row, from a tensor": lambda batch: len(batch["inputs"]) * max(batch["sizes"].tolist()),
    "the larger class": lambda batch: max(len(batch["inputs"][batch["sizes"] == size]) for size in (1, 5)),
    "the sum of the lengths": lambda batch: sum(batch["lengths"]),
}


@pytest.mark.parametrize("name", DIVISORS)
def test_a_divisor_that_grows_on_copies_of_a_row_need_not_add_up(name):
    def function(model, batch):
        return F.cross_entropy(model(batch["inputs"]), batch["targets"], reduction="sum") / DIVISORS[name](batch)

    model, lengths = mlp(), [1] * 9 + [5] * 7 + [1] * 16
    batch = batch_with([], has_names=False)
    batch |= {"lengths": lengths} if "list" in name or "sum" in name else {"sizes": torch.tensor(lengths)}
    function(plain := copy.deepcopy(model), batch).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: function(model, batch))
    with inject_oom(model[0], above=8) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate" if "sum" in name else "chunk")
    assert_within_rounding(gradients(model), gradients(plain))


def test_an_array_among_the_further_arguments():
    def function(model, inputs, groups):
        return model(inputs).square().mean() / len(set(groups))

    model, arguments = mlp(), (batch_of(8)[0], np.array([0, 0, 1, 1, 1, 1, 0, 0]))
    function(plain := copy.deepcopy(model), *arguments).backward()
    with inject_oom(model[0], above=2) as fault:
        autobatch.train_step(model, exact=True)(lambda *given: function(model, *given))(*arguments)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))


LENGTHS = {"a list": list, "an array": np.array, "a tensor": torch.tensor}


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("name", LENGTHS)
def test_a_batch_that_the_step_cuts_to_its_longest_row(name, is_masked):
    def function(model, batch):
        longest = max(batch[1].tolist() if name == "a tensor" else batch[1])
        losses, mask = model(batch[0][:, :longest]).square().mean(2), batch[2][:, :longest]
        return (losses * mask).sum() / mask.sum() if is_masked else losses.mean()

    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 2))
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: function(model, batch))
    with inject_oom(model[0][0], above=2) as fault:
        for lengths in ([6] * 8, [6, 6, 3, 3, 4, 4, 6, 6]):
            batch = torch.randn(8, 6, 4), LENGTHS[name](lengths), torch.arange(6) < torch.tensor(lengths)[:, None]
            function(plain, batch).backward()
            step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate" if is_masked else "chunk")
    assert_within_rounding(gradients(model), gradients(plain))
