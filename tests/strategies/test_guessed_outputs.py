"""Outputs with no rows, where an inexact split has to guess how they are joined."""

import pytest
import torch
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from tests.guard.twins import batch_of, classify, mlp


def outputs_of(model, batch):
    """The root keeps the step from being accumulated. Its shape is that of a loss which starts as `torch.zeros(1)`."""
    loss = torch.zeros(1) + classify(model, batch).sqrt()
    return loss, torch.cat([loss, loss.square()]).detach().repeat(5)[:7], F.one_hot(batch[1], 7).sum(0).square()


def by_hand(model, rows):
    parts = zip(*(each.split(rows) for each in batch_of(8)), strict=True)
    losses, terms, counts = map(torch.stack, zip(*(outputs_of(model, part) for part in parts), strict=True))
    return losses.mean(0), terms.mean(0), counts.sum(0)


def limited(function, rows):
    def step(batch):
        output = function(batch)
        if len(batch[0]) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return output

    return step


@pytest.mark.parametrize("rows", [4, 2])
def test_a_train_step_averages_floats_and_adds_counts(rows):
    model = mlp()
    step = autobatch.train_step(model)(limited(lambda batch: outputs_of(model, batch), rows))
    torch.testing.assert_close(step(batch_of(8)), by_hand(model, rows))
    assert (step.strategy, step.micro_batch_size) == ("inexact", rows)


def test_a_loss_of_one_element_is_not_taken_for_a_single_row():
    model = mlp()
    step = autobatch.train_step(model)(lambda batch: outputs_of(model, batch))
    with inject_oom(model, above=1) as fault:
        output = step(batch_of(8))
    assert fault.fired
    assert (step.strategy, step.micro_batch_size) == ("inexact", 1)
    torch.testing.assert_close(output, by_hand(model, 1))


def test_a_custom_step_does_the_same():
    model = mlp()

    def step(batch):
        (outputs := outputs_of(model, batch))[0].backward()
        return outputs

    step = autobatch.custom_step(model, torch.optim.SGD(model.parameters(), 0))(limited(step, 4))
    torch.testing.assert_close(step(batch_of(8)), by_hand(model, 4))
    assert step.strategy == "inexact"


def test_inference_guesses_only_a_single_number():
    model = mlp()
    step = autobatch.infer_step(model)(limited(lambda batch: outputs_of(model, batch)[0], 4))
    torch.testing.assert_close(step(batch_of(8)), by_hand(model, 4)[0])
    step = autobatch.infer_step(model)(limited(lambda batch: outputs_of(model, batch)[1], 4))
    with pytest.raises(autobatch.InvalidArgumentError, match=r"no dimension for the rows: \[4, 4\] rows gave shapes"):
        step(batch_of(8))
