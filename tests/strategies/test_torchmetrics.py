"""Steps that update a metric of torchmetrics, with the rows or with a value for the whole batch."""

import pytest
import torch
import torchmetrics
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from tests.guard.twins import batch_of, mlp


class MeanOfBatches(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("means", [])

    def update(self, values):
        self.means.append(values.detach().mean())

    def compute(self):
        return torch.stack(self.means)


def collection():
    kinds = (torchmetrics.Accuracy, torchmetrics.F1Score, torchmetrics.AUROC)
    return torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in kinds])


# The metric, and its arguments given the rows' losses, scores and targets.
ADDING_UP = {
    "a mean of rows": (torchmetrics.MeanMetric, lambda losses, *_: [losses]),
    "a weighted mean": (torchmetrics.MeanMetric, lambda losses, *_: [losses.mean(), len(losses)]),
    "a sum of sums": (torchmetrics.SumMetric, lambda losses, *_: [losses.sum()]),
    "all rows": (torchmetrics.CatMetric, lambda losses, *_: [losses]),
    "a correlation": (torchmetrics.PearsonCorrCoef, lambda losses, scores, _: [losses, scores[:, 0]]),
    "a collection": (collection, lambda _, scores, targets: [scores, targets]),
}
BY_BATCH = {
    "a mean of means": (torchmetrics.MeanMetric, lambda losses, *_: [losses.mean()]),
    "a sum of means": (torchmetrics.SumMetric, lambda losses, *_: [losses.mean()]),
    "a count of batches": (torchmetrics.SumMetric, lambda *_: [1.0]),
    "the smallest mean": (torchmetrics.MinMetric, lambda losses, *_: [losses.mean()]),
    "all means": (torchmetrics.CatMetric, lambda losses, *_: [losses.mean()]),
    "a running mean": (lambda: torchmetrics.RunningMean(2), lambda losses, *_: [losses.mean()]),
    "the user's own": (MeanOfBatches, lambda losses, *_: [losses]),
}


@pytest.mark.parametrize("name", ADDING_UP | BY_BATCH)
def test_the_metric_ends_as_with_whole_batches(name):
    def function(batch, metric):
        losses = F.cross_entropy(scores := model(batch[0]), batch[1], reduction="none")
        metric.update(*arguments(losses.detach(), scores.detach(), batch[1]))
        return losses.mean()

    model, (make, arguments) = mlp(), (ADDING_UP | BY_BATCH)[name]
    step, metric, expected = autobatch.train_step(model, exact=True)(function), make(), make()
    with inject_oom(model[0], above=8) as fault:
        for rows in (4, 32, 24):
            step(batch_of(rows, rows), metric)
    for rows in (4, 32, 24):
        function(batch_of(rows, rows), expected)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate" if name in ADDING_UP else "chunk")
    torch.testing.assert_close(metric.compute(), expected.compute())


@pytest.mark.parametrize("convert", [lambda value: value, float], ids=["tensor", "float"])
@pytest.mark.parametrize("name", ["retrieval_average_precision", "retrieval_reciprocal_rank", "retrieval_auroc"])
def test_a_returned_value_that_is_a_constant_for_rows_of_one_class(name, convert):
    def function(batch):
        scores, is_relevant = model(batch[0])[:, 0], batch[1] > 0
        metric = getattr(torchmetrics.functional.retrieval, name)
        return scores.square().mean(), convert(metric(scores.detach().sigmoid(), is_relevant))

    model, batch = mlp(), (batch_of(8)[0], torch.tensor([0, 0, 1, 1, 1, 1, 0, 0]))
    with inject_oom(model[0], above=2) as fault:
        _, value = autobatch.train_step(model, exact=True)(function)(batch)
    assert fault.fired
    torch.testing.assert_close(value, function(batch)[1])
