"""Losses that skip their term for pairs of rows when they find none, as on copies of a row or in a micro-batch."""

import copy
from collections import Counter
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autobatch
from autobatch.testing import inject_oom, memory_limit
from tests.checks import assert_within_rounding, gradients

# In neither order do two neighbours hold a triplet, and in the second they never differ.
LABELS = {"two views": torch.arange(4).repeat(2), "runs": torch.tensor([0, 0, 1, 1, 1, 1, 0, 0])}


def triplets_in(y):
    same = y[:, None] == y
    return (same & ~torch.eye(len(y), dtype=torch.bool))[:, :, None] & ~same[:, None, :]


def triplet_loss(z, y):
    return F.triplet_margin_loss(*(z[each] for each in triplets_in(y).nonzero(as_tuple=True)))


def if_rows_have(has_pairs):
    return lambda z, y: triplet_loss(z, y) if has_pairs(y) else 0


def ranking(is_enough):
    def term(z, y):
        relevant, others = z[y == 0], z[y != 0]
        return F.softplus(others[:, None] - relevant).mean() if is_enough(relevant) and is_enough(others) else 0

    return term


def mined_in_python(z, y):
    labels = y.tolist()
    found = [(a, p, n) for a, p, n in permutations(range(len(labels)), 3) if labels[a] == labels[p] != labels[n]]
    return F.triplet_margin_loss(*(z[list(each)] for each in zip(*found, strict=True))) if found else 0


def easy_negatives(z, y):
    """It adds nothing for copies of two rows, so only the code that runs tells them from their parts."""
    labels = y.numpy()
    if not 1 < len(set(labels)) < len(labels):
        return 0
    return (z[:, None] - z).square().sum(-1)[y[:, None] == y].mean()


def spread(z, _):
    return z.std(0).mean()


def has_variance(y):
    try:
        torch.linalg.cholesky(y.float().var(correction=0).view(1, 1))
    except torch.linalg.LinAlgError:
        return False
    return True


def if_classes(has_several):
    return lambda z, y: spread(z, y) if has_several(y) else 0


SKIPPING = {
    "the length of the indices": if_rows_have(lambda y: len(torch.where(triplets_in(y))[0])),
    "the size of a selection": if_rows_have(lambda y: triplets_in(y)[triplets_in(y)].numel()),
    "a count": if_rows_have(lambda y: triplets_in(y).sum().item() > 0),
    "a count in floats": if_rows_have(lambda y: triplets_in(y).float().sum().item() > 0),
    "a list of flags": if_rows_have(lambda y: any(triplets_in(y).flatten().tolist())),
    "an array of flags": if_rows_have(lambda y: triplets_in(y).numpy().any()),
    "the number of distinct labels": if_classes(lambda y: len(y.unique()) > 1),
    "the number of labels that occur": if_classes(lambda y: (F.one_hot(y, 4).sum(0) > 0).sum() > 1),
    "two flags in one tensor": if_classes(lambda y: ((y == 0).sum() > 0) & ((y != 0).sum() > 0)),
    "either of two flags in one tensor": if_classes(lambda y: not ((y == 0).sum() == 0) | ((y != 0).sum() == 0)),
    "all of several flags": if_classes(lambda y: (F.one_hot(y.clamp(max=1), 2).sum(0) > 0).all()),
    "a test for equal tensors": if_classes(lambda y: not y.equal(y.roll(1))),
    "a mean in Python": if_classes(lambda y: 0 < (y == 0).float().mean().item() < 1),
    "an error that is caught": if_classes(has_variance),
    "a set in Python": if_classes(lambda y: len(set(y.tolist())) > 1),
    "the lengths of two selections": ranking(len),
    "a least length of two selections": ranking(lambda rows: len(rows) > 1),
    "the lengths of two repetitions": if_classes(
        lambda y: len(y.repeat_interleave((y == 0).long())) and len(y.repeat_interleave(y))
    ),
    "a weight for each class that occurs": lambda z, y: F.cross_entropy(z, y) / len(set(y.tolist())),
    "a miner in Python": mined_in_python,
    "a test in NumPy": easy_negatives,
}


def compare(term, y, most_rows=2):
    """Returns the strategy, and whether the term counted."""
    model, x = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 4)), torch.randn(len(y), 4)

    def loss_of(model, x, y):
        z = model(x)
        return z.square().mean() + term(z, y)

    (loss := loss_of(plain := copy.deepcopy(model), x, y)).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: loss_of(model, *batch))
    with inject_oom(model[0][0], above=most_rows) as fault:
        step((x, y))
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    return step.strategy, bool(loss != plain(x).square().mean())


@pytest.mark.parametrize("most_rows", [1, 2])
@pytest.mark.parametrize("order", LABELS)
@pytest.mark.parametrize("name", SKIPPING)
def test_a_term_that_every_micro_batch_would_skip_is_kept(name, order, most_rows):
    assert compare(SKIPPING[name], LABELS[order], most_rows) == ("chunk", True)


@pytest.mark.parametrize(
    "name",
    [
        "the length of the indices",
        "a count",
        "the lengths of two selections",
        "a set in Python",
        "an error that is caught",
    ],
)
def test_a_term_is_kept_if_only_a_later_batch_has_pairs(name):
    model, x = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 4)), torch.randn(8, 4)

    def loss_of(model, x, y):
        z = model(x)
        return z.square().mean() + SKIPPING[name](z, y)

    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: loss_of(model, *batch))
    with inject_oom(model[0][0], above=1) as fault:
        for y in (torch.zeros(8, dtype=torch.long), LABELS["runs"]):
            loss_of(plain, x, y).backward()
            step((x, y))
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.parametrize("labels", [list("aabbbbaa"), LABELS["runs"].float(), LABELS["runs"].numpy()], ids=type)
def test_labels_of_other_types(labels):
    term = if_classes(lambda y: len(set(y if isinstance(y, list) else y.tolist())) > 1)
    assert compare(term, labels) == ("chunk", True)


@pytest.mark.parametrize(
    "is_enough",
    [lambda counts: len(counts) > 2, lambda counts: sorted([0, *counts.values()])[-2] > 2],
    ids=["three classes", "two classes of three rows"],
)
def test_a_term_that_needs_more_than_copies_of_two_rows(is_enough):
    term = if_classes(lambda y: is_enough(Counter(y.tolist())))
    assert compare(term, torch.arange(3).repeat(3)) == ("chunk", True)


def test_a_least_length_that_copies_of_the_analysed_row_do_not_reach():
    term = if_classes(lambda y: len((torch.arange(4) < y[:, None]).nonzero()) > 10)
    assert compare(term, torch.tensor([1, 2, 2, 2, 2, 2, 2, 1])) == ("chunk", True)


class Centred(nn.Linear):
    """Centres its outputs if `is_due` says so of the labels."""

    def forward(self, x, y):
        z = super().forward(x)
        return z - z.mean(0) if self.is_due(y) else z


@pytest.mark.parametrize(
    "is_due",
    [has_variance, lambda y: len(y.unique()) > 1, lambda y: len(triplets_in(y).nonzero())],
    ids=["an error", "distinct labels", "triplets"],
)
def test_a_module_that_would_skip_it_in_each_chunk_is_not_chunked(is_due):
    model, x, y = (
        nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Tanh()), Centred(4, 4)]),
        torch.randn(8, 4),
        LABELS["runs"],
    )
    model[1].is_due = is_due

    def loss_of(model):
        return lambda batch: spread(model[1](model[0](batch[0]), batch[1]).exp(), None)

    loss_of(plain := copy.deepcopy(model))((x, y)).backward()
    step = autobatch.train_step(model, exact=True)(loss_of(model))
    with inject_oom(model[0][0], above=2) as fault:
        step((x, y))
    assert fault.fired
    assert step.strategy == "chunk"
    assert_within_rounding(gradients(model), gradients(plain))


def checking(check):
    def term(z, y):
        assert check(z, y)
        return F.cross_entropy(z, y)

    return term


HARMLESS = {
    "a finite loss": checking(lambda z, y: F.cross_entropy(z, y).isfinite()),
    "two finite losses": checking(lambda z, y: F.cross_entropy(z, y).isfinite() & z.mean().isfinite()),
    "finite means": checking(lambda z, _: z.mean(0).isfinite().all()),
    "neither NaN nor infinite": checking(lambda z, _: not z.mean().isnan() | z.mean().isinf()),
    "no NaN among the means": checking(lambda z, _: ~z.mean(0).isnan().any()),
    "labels within bounds": checking(lambda _, y: (y.min() >= 0) & (y.max() < 4)),
    "no label selected as invalid": checking(lambda _, y: not len(y[y < 0])),
    "labels that Python checks": checking(lambda _, y: min(y.tolist()) >= 0),
    "a mask from the model's outputs": checking(
        lambda z, y: y.tolist() and (not len(z[z > 1e9]) or z[z > 1e9].sum() is not None)
    ),
    "a perplexity as a number": checking(lambda z, y: F.cross_entropy(z, y).exp().item()),
    "a statistic in a message": checking(lambda z, _: f"{z.median():.2f}"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_the_micro_batches_vouch_for_is_accumulated(name):
    assert compare(HARMLESS[name], LABELS["runs"]) == ("accumulate", True)


def test_code_for_one_kind_of_row_does_not_rule_out_later_batches():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 4)), torch.randn(8, 4)

    def loss_of(model, x, y):
        return F.cross_entropy(model(x), y.clamp(min=0) if -1 in y.tolist() else y)

    plain, strategies = copy.deepcopy(model), []
    step = autobatch.train_step(model, exact=True)(lambda batch: loss_of(model, *batch))
    with inject_oom(model[0][0], above=2) as fault:
        for y in (torch.tensor([0, 1, 0, 1, 0, 1, -1, 0]), LABELS["runs"], LABELS["runs"]):
            loss_of(plain, x, y).backward()
            step((x, y))
            strategies.append(step.strategy)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    assert (strategies[0], strategies[-1]) == ("chunk", "accumulate")


def correlation(scores, targets):
    """On copies of a row it is a constant, which has no gradient."""
    return torch.corrcoef(torch.stack([scores, targets]))[0, 1] if targets.std() > 0 else torch.tensor(0.0)


@pytest.mark.parametrize(
    "loss",
    [correlation, lambda scores, targets: (scores - targets).topk(5).values.mean()],
    ids=["correlation", "top 5"],
)
def test_a_loss_that_raises_on_a_few_copies_is_chunked_under_a_real_limit(loss):
    model = nn.Sequential(nn.Linear(4, 2**14), nn.Tanh(), nn.Linear(2**14, 1), nn.Flatten(0))
    batch = torch.randn(256, 4), torch.randn(256)
    loss((plain := copy.deepcopy(model))(batch[0]), batch[1]).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model(batch[0]), batch[1]))
    with memory_limit("12MiB") as fault:
        step(batch)
    assert fault.fired
    assert step.strategy == "chunk"
    assert_within_rounding(gradients(model), gradients(plain))
