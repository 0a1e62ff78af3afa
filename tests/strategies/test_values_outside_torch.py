"""Steps that work something out from the batch in Python or NumPy, where no operator shows it."""

import copy

import numpy
import pytest
import torch

import autobatch
from tests.checks import assert_within_rounding, gradients
from tests.strategies.kinds import Net, batch_of, each_token

ROWS = 24


def sparse_batch(rewarded=(5, 11, 12), rare=(9, 10)):
    """Nearly all rows are alike in what is not a tensor, so two that are picked blindly will be."""
    rewards = numpy.isin(numpy.arange(ROWS), rewarded).astype("float32")
    tensors = batch_of(rows=ROWS)
    return {
        "x": tensors["x"],
        "y": tensors["y"],
        "array": rewards,
        "list": rewards.tolist(),
        "names": ["rare" if row in rare else "common" for row in range(ROWS)],
        "records": [{"id": 7, "weight": 1 + float(each)} for each in rewards],
    }


def class_frequencies(batch):
    labels = [len(name) for name in batch["names"]]
    return torch.from_numpy(numpy.bincount(labels, minlength=100) / len(labels))[torch.tensor(labels)]


MEETING = {
    "an array less its mean": lambda batch: 1 + torch.from_numpy(batch["array"] - batch["array"].mean()),
    "a running total": lambda batch: 1 + torch.from_numpy(batch["array"].cumsum()),
    "a list over its maximum": lambda batch: torch.tensor([(1 + r) / (1 + max(batch["list"])) for r in batch["list"]]),
    "shares of strings": lambda batch: torch.tensor(list(map(batch["names"].count, batch["names"]))) / len(batch["x"]),
    "a field of records": lambda batch: torch.tensor(
        [each["weight"] / max(other["weight"] for other in batch["records"]) for each in batch["records"]]
    ),
    "a table of frequencies": class_frequencies,
}
APART = {
    "an array": lambda batch: 1 + torch.from_numpy(batch["array"]),
    "strings": lambda batch: torch.tensor([float(len(name)) for name in batch["names"]]),
    "a field of records": lambda batch: torch.tensor([each["weight"] for each in batch["records"]]),
}


def run(weights_of, batches):
    """The strategy of each step, and how often the function was called in it."""
    plain, calls, seen = Net(), [], []
    model = copy.deepcopy(plain)
    model.register_forward_hook(lambda *_: calls.append(None))

    def loss(model, batch):
        return (each_token(model, batch).mean(1) * weights_of(batch)).mean()

    step = autobatch.train_step(model, micro_batch_size=6)(lambda batch: loss(model, batch))
    for batch in batches:
        model.zero_grad(), plain.zero_grad(), calls.clear()
        step(batch)
        loss(plain, batch).backward()
        assert_within_rounding(gradients(model), gradients(plain), 2e-5)
        seen.append((step.strategy, len(calls)))
    return seen


@pytest.mark.parametrize("name", MEETING)
def test_a_statistic_of_the_batch_is_not_taken_for_each_micro_batch(name):
    assert run(MEETING[name], [sparse_batch()])[0][0] == "chunk"


def test_a_list_that_is_empty_in_the_first_row_is_compared_too():
    def weights_of(batch):
        return torch.tensor([(1 + len(each)) / (1 + max(map(len, batch["tags"]))) for each in batch["tags"]])

    batch = batch_of(rows=ROWS)
    tags = [["rare"] * (row in (9, 10)) for row in range(ROWS)]
    boxes = [torch.zeros(10 * row + 10) for row in range(ROWS)]  # so that the costliest row is not a tagged one
    assert run(weights_of, [{"x": batch["x"], "y": batch["y"], "tags": tags, "boxes": boxes}])[0][0] == "chunk"


@pytest.mark.parametrize("name", MEETING)
def test_nor_if_the_rows_differ_only_in_a_later_batch(name):
    assert run(MEETING[name], [sparse_batch((), ()), sparse_batch()])[1][0] == "chunk"


@pytest.mark.parametrize("name", APART)
def test_a_value_for_each_row_accumulates_and_the_analysis_settles(name):
    in_turn = [sparse_batch(rewarded=()), sparse_batch(rare=())]
    seen = run(APART[name], in_turn * 2)
    assert {strategy for strategy, _ in seen} == {"accumulate"}
    assert [calls for _, calls in seen[2:]] == [ROWS // 6] * 2
