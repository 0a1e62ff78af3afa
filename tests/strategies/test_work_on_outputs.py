"""An `infer_step` whose Python or NumPy code works on the model's outputs, perhaps on those of all rows at once."""

import logging
import math
from itertools import chain

import numpy
import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom, memory_limit
from tests.checks import logged
from tests.guard.twins import batch_of, mlp

BY_VALUE = "a few rows give the same outputs together as apart"
NAMES = numpy.array(["cat", "dog", "bird"])


def sorted_in_place(values):
    values.sort()
    return values


# Each is given the scores of 32 rows.
NEEDS_ALL_ROWS = {
    "a sorted list": lambda s: sorted(s[:, 0].tolist()),
    "a list sorted downwards": lambda s: sorted(s[:, 0].tolist(), reverse=True),
    "a list sorted in place": lambda s: sorted_in_place(s[:, 0].tolist()),
    "a sorted array": lambda s: numpy.sort(s[:, 0].numpy()),
    "an array sorted in place": lambda s: sorted_in_place(s[:, 0].numpy()),
    "the best ten": lambda s: sorted(s[:, 0].tolist())[-10:],
    "the first ten": lambda s: s[:, 0].tolist()[:10],
    "a running total": lambda s: numpy.cumsum(s[:, 0].numpy()),
    "a reversed array": lambda s: s.numpy()[::-1],
    "the late rows doubled": lambda s: [x * (1 + (row > 10)) for row, x in enumerate(s[:, 0].tolist())],
    "a function of a mean, times the rows": lambda s: math.exp(s.mean().item()) * len(s),
    "the rows, up to ten": lambda s: {"scores": s, "count": min(len(s), 10)},
    "whether there are many rows": lambda s: {"scores": s, "many": len(s) > 15},
    "a word for the number of rows": lambda s: {"scores": s, "size": "large" if len(s) > 15 else "small"},
    "a masked array": lambda s: numpy.ma.masked_less(s.numpy(), 0).filled(s.numpy().min()),
}
TREATS_ROWS_APART = {
    "strings": lambda s: NAMES[s.argmax(1).numpy()],
    "objects": lambda s: NAMES.astype(object)[s.argmax(1).numpy()],
    "an array with negative strides": lambda s: s.numpy()[:, ::-1],
    "a masked array": lambda s: numpy.ma.masked_less(s.numpy(), 0),
    "a sparse tensor": lambda s: s.relu().to_sparse(),
    "a dictionary for each row": lambda s: [{"best": max(row)} for row in s.tolist()],
    "a mean times the rows": lambda s: s.mean().item() * len(s),
}


def plain(output):
    if isinstance(output, dict):
        return {key: plain(value) for key, value in output.items()}
    if isinstance(output, list | tuple):
        return list(map(plain, output))
    if hasattr(output, "tolist"):
        return type(output), plain((output.to_dense() if torch.is_tensor(output) else output).tolist())
    return pytest.approx(output, abs=1e-5) if isinstance(output, float) else output


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "work", [pytest.param(work, id=name) for each in (NEEDS_ALL_ROWS, TREATS_ROWS_APART) for name, work in each.items()]
)
def test_the_outputs_are_the_whole_batchs(work, seed):
    model, (inputs, _) = mlp(), batch_of(32, seed)
    step = autobatch.infer_step(model, exact=True)(lambda inputs: work(model(inputs)))
    with inject_oom(model[0], above=4) as fault, logged(logging.WARNING) as log:
        output = step(inputs)
    with torch.no_grad():
        assert plain(output) == plain(work(model(inputs)))
    assert fault.fired
    assert not any(BY_VALUE in line for line in log)


@pytest.mark.parametrize("export", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_what_is_returned_as_it_left_torch_is_joined(export):
    model, (inputs, _) = mlp(), batch_of(32)
    step = autobatch.infer_step(model)(lambda inputs: {"scores": export(model(inputs))})
    with inject_oom(model[0], above=4) as fault:
        output = step(inputs)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate")
    assert plain(output["scores"]) == plain(export(model(inputs).detach()))


BESIDE_A_LOSS = {
    "a count made in NumPy": lambda scores, labels: (labels.numpy() == 2).sum(),
    "a count made in Python": lambda scores, labels: sum(label == 2 for label in labels.tolist()),
    "a number of distinct values": lambda scores, labels: len(set((labels * scores[:, 0]).tolist())),
    "NumPy's scalar beside a list": lambda scores, labels: (scores.numpy().max(), labels.tolist()),
    "arrays beside a list": lambda scores, labels: ([*scores.numpy().T], labels.tolist()),
}


@pytest.mark.parametrize("name", BESIDE_A_LOSS)
def test_what_python_works_out_beside_a_loss_is_the_whole_batchs(name):
    def function(batch):
        scores = model(batch[0])
        return nn.functional.cross_entropy(scores, batch[1]), BESIDE_A_LOSS[name](scores.detach(), batch[1])

    # Each micro-batch gives the same count, and the rows at their ends give none.
    model, batch = mlp(), (batch_of(32)[0], torch.tensor([0, 0, 0, 0, 2, 0, 0, 0] * 4))
    with inject_oom(model[0], above=8) as fault, logged(logging.WARNING) as log:
        _, extras = autobatch.train_step(model, exact=True)(function)(batch)
    assert fault.fired
    assert plain(extras) == plain(function(batch)[1])
    assert not any("analysis of this step failed" in line for line in log)


def test_a_count_of_the_batchs_own_strings_is_the_whole_batchs():
    model, batch = mlp(), (batch_of(32)[0], [*"aaaabaaa"] * 4)
    step = autobatch.train_step(model, exact=True)(lambda batch: (model(batch[0]).mean(), batch[1].count("b")))
    with inject_oom(model[0], above=8) as fault:
        assert step(batch)[1] == 4
    assert fault.fired


def test_a_returned_number_that_starts_at_zero_costs_no_accumulation():
    model, batch = mlp(), (batch_of(32)[0], ["a name"] * 32)
    step = autobatch.train_step(model)(lambda batch, epoch: (model(batch[0]).square().mean(), epoch))
    with inject_oom(model[0], above=8):
        assert [(step(batch, epoch)[1], step.strategy) for epoch in range(4)] == [(e, "accumulate") for e in range(4)]


def wide_outputs(work, **options):
    """The outputs of all rows do not fit, so chunks of the model are of no use."""
    model, inputs = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8192)), batch_of(256)[0]
    step = autobatch.infer_step(model, **options)(lambda inputs: work(model(inputs).amax(1).tolist()))
    with memory_limit("4MiB") as fault, logged(logging.WARNING) as log:
        outputs = [step(inputs) for _ in range(3)]
    assert fault.fired
    return step, outputs, model(inputs).amax(1).tolist(), sum(BY_VALUE in line for line in log)


@pytest.mark.parametrize(("options", "warnings"), [({}, 1), ({"join": lambda parts: [*chain(*parts)]}, 0)])
def test_where_chunks_do_not_fit_the_batch_is_split_with_a_warning(options, warnings):
    step, outputs, scores, warned = wide_outputs(lambda scores: [2 * each for each in scores], **options)
    assert (step.strategy, step.stats.inexact_steps, warned) == ("accumulate", 0, warnings)
    assert outputs == plain([[2 * each for each in scores]] * 3)


@pytest.mark.parametrize("reverse", [False, True])
def test_sorting_is_never_taken_to_treat_rows_apart(reverse):
    with pytest.raises(autobatch.NothingFitsError):
        wide_outputs(lambda scores: sorted(scores, reverse=reverse), exact=True)


class RowByRow(nn.Sequential):
    """It cannot be chunked, because the analysis cannot follow its loop."""

    def forward(self, tokens):
        return torch.stack([self[2](self[1](row)) for row in self[0](tokens)])


@pytest.mark.parametrize(
    ("work", "warnings"),
    [(lambda x: x, 0), (lambda x: list(map(str, x.tolist())), 1), (lambda x: +x.numpy(), 1)],
)
def test_python_after_a_loop_over_the_model_is_warned_of(work, warnings):
    model, tokens = RowByRow(nn.Embedding(9, 8), nn.Tanh(), nn.Linear(8, 9)), torch.arange(16) % 9

    def generate(tokens):
        for _ in range(3):
            tokens = model(tokens).argmax(1)
        return work(tokens)

    step = autobatch.infer_step(model)(generate)
    with inject_oom(model[0], above=4) as fault, logged(logging.WARNING) as log:
        output = step(tokens)
    assert plain(output) == plain(generate(tokens))
    assert (bool(fault.fired), step.strategy, sum(BY_VALUE in line for line in log)) == (True, "accumulate", warnings)
