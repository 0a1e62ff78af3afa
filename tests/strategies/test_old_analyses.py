"""An analysis stands for only so many batches, because a step can change in ways that no micro-batch shows."""

import copy
import logging
from unittest import mock

import pytest
import torch
from torch import nn

import autobatch
from autobatch.guard import analyses, kept_analysis
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, logged, oom, weights
from tests.rigs import referee


@pytest.fixture
def short_lifetimes(monkeypatch):
    monkeypatch.setattr(kept_analysis, "_FIRST_LIFETIME", 2)
    monkeypatch.setattr(kept_analysis, "_LONGEST_LIFETIME", 8)


@pytest.fixture
def analyse():
    with mock.patch.object(analyses, "analyse", side_effect=analyses.analyse) as analyse:
        yield analyse


def network(width=4):
    return nn.Sequential(nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4)))


def warnings_after(losses, *, whole=()):
    """One batch for each loss, split unless its index is in `whole`. Also checks the last batch's gradient."""
    model, strategies = network(), []
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda x, loss: loss(model(x)))
    with inject_oom(model[0][0], above=4) as fault, logged(logging.WARNING) as messages:
        for index, loss in enumerate(losses):
            model.zero_grad()
            step(batch := torch.randn(2 if index in whole else 16, 4), loss)
            strategies.append(step.strategy)
    loss(plain(batch)).backward()
    assert (bool(fault.fired), strategies[0]) == (True, "accumulate")
    assert_within_rounding(gradients(model), gradients(plain))
    return [each for each in messages if "changed since" in each]


def before_and_after(loss, before, after):
    return [lambda y, is_late=is_late: loss(y, is_late) for is_late in [False] * before + [True] * after]


# These index where they could branch: from Python 3.12, each branch may get its own copy of a call, and that is seen.
CHANGES = {
    "an offset": (lambda y, is_late: y.square().sum() / (len(y) + 3 * is_late), "`div`"),
    "a sum to a mean": (lambda y, is_late: y.square().sum() / (1, len(y))[is_late], "divided in another way"),
    "a clamp": (lambda y, is_late: y.sum() / (y > -9).sum().clamp(min=1 + 99 * is_late), "divided in another way"),
    "a slice": (lambda y, is_late: y[: 8 if is_late else None].square().mean(), "`slice`"),
    "a transpose": (lambda y, is_late: (y, y.t())[is_late].softmax(1).square().mean(), "`_softmax`"),
    "a shifted copy": (lambda y, is_late: ((y, torch.cat([y[1:], y[:1]]))[is_late] * y).mean(), "`slice`"),
}


@pytest.mark.usefixtures("short_lifetimes")
@pytest.mark.parametrize("change", CHANGES)
def test_an_unseen_change_is_warned_of_and_then_followed(change):
    loss, cause = CHANGES[change]
    (warning,) = warnings_after(before_and_after(loss, 2, 2))
    assert cause in warning
    assert "Up to 2 of the last 3 batches" in warning


def test_the_first_analysis_stands_for_128_batches():
    (warning,) = warnings_after(before_and_after(CHANGES["an offset"][0], 128, 2))
    assert "Up to 128 of the last 129 batches" in warning


@pytest.mark.usefixtures("short_lifetimes")
def test_a_schedule_is_no_change():
    losses = [lambda y, beta=beta: y.square().mean() + beta / 10 * y.abs().mean() for beta in range(10)]
    assert not warnings_after(losses)


@pytest.mark.usefixtures("short_lifetimes")
def test_there_is_no_warning_if_no_batch_was_split_since_the_change_could_have_come():
    assert not warnings_after(before_and_after(CHANGES["an offset"][0], 1, 3), whole=(1, 2))


@pytest.mark.usefixtures("short_lifetimes")
def test_there_is_no_warning_of_a_change_that_a_micro_batch_would_have_shown():
    assert not warnings_after(before_and_after(lambda y, is_late: y.std() if is_late else y.mean(), 3, 1))


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.layers, self.change, self.is_late = network()[0], change, False

    def forward(self, x):
        return self.change(self.layers(x), self.is_late)


def warnings_after_chunks(change, before, after, loss=torch.std):
    """The module changes after so many batches, all too large. Also checks the last batch's gradient."""
    model, strategies = Changing(change), []
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda x: loss(model(x)))
    with inject_oom(model.layers[0], above=4) as fault, logged(logging.WARNING) as messages:
        for is_late in [False] * before + [True] * after:
            model.is_late = plain.is_late = is_late
            model.zero_grad()
            step(batch := torch.randn(16, 4))
            strategies.append(step.strategy)
    loss(plain(batch)).backward()
    assert (bool(fault.fired), set(strategies)) == (True, {"chunk"})
    assert_within_rounding(gradients(model), gradients(plain))
    return [each for each in messages if "changed since" in each]


MODULE_CHANGES = {
    "a divisor": (lambda y, is_late: y / (2, len(y))[is_late], "Changing depends on"),
    "an offset": (lambda y, is_late: y / (is_late * len(y) + 3), "`div`"),
    "a shifted copy": (lambda y, is_late: (y, torch.cat([y[1:], y[:1]]))[is_late] * y, "`slice`"),
    "a threshold": (lambda y, is_late: y * (1 + (len(y) > (99, 8)[is_late])), "depends on the number of rows"),
}


@pytest.mark.usefixtures("short_lifetimes")
@pytest.mark.parametrize("change", MODULE_CHANGES)
def test_an_unseen_change_in_a_chunked_module_is_warned_of_and_then_followed(change):
    function, cause = MODULE_CHANGES[change]
    (warning,) = warnings_after_chunks(function, 2, 2)
    assert cause in warning
    assert "Up to 2 of the last 3 batches" in warning


@torch.library.custom_op("old_analyses::mean_row", mutates_args=())
def mean_row(rows: torch.Tensor) -> torch.Tensor:
    return rows.mean(0)


mean_row.register_fake(lambda rows: rows.mean(0))


def centred_by_a_custom_operator(y, is_late):
    return y - mean_row((torch.zeros(1, 4), y.detach())[is_late])


@pytest.mark.usefixtures("short_lifetimes")
def test_a_change_that_the_analysis_cannot_follow_is_warned_of_as_a_doubt():
    (warning,) = warnings_after(
        before_and_after(lambda *given: centred_by_a_custom_operator(*given).square().mean(), 2, 2)
    )
    assert "may have changed since" in warning


@pytest.mark.usefixtures("short_lifetimes")
def test_it_is_also_warned_of_in_a_chunked_module():
    (warning,) = warnings_after_chunks(centred_by_a_custom_operator, 2, 2)
    assert "may have changed since" in warning


@pytest.mark.usefixtures("short_lifetimes")
def test_it_is_also_warned_of_if_the_loss_raises_on_a_few_rows():
    assert warnings_after_chunks(MODULE_CHANGES["an offset"][0], 2, 2, lambda y: y.topk(8, dim=0).values.mean())


@pytest.mark.usefixtures("short_lifetimes")
@pytest.mark.parametrize("before", [2, 3], ids=["between analyses", "at an analysis"])
@pytest.mark.parametrize(
    "change",
    [lambda y, is_late: y * (1 + is_late), lambda y, is_late: y - y.mean(0) if is_late else y],
    ids=["a schedule", "other code"],
)
def test_there_is_no_warning_if_every_chunk_was_right(change, before):
    assert not warnings_after_chunks(change, before, 8)


@pytest.mark.usefixtures("short_lifetimes")
def test_there_is_no_warning_of_a_module_that_only_some_batches_use():
    model, strategies = nn.ModuleList([network(), network()]), set()
    step = autobatch.train_step(model, exact=True)(lambda x, depth: nn.Sequential(*model[:depth])(x).std())
    with inject_oom(model[0][0][0], above=4), logged(logging.WARNING) as messages:
        for depth in (2, 2, 2, 1, 1):
            step(torch.randn(16, 4), depth)
            strategies.add(step.strategy)
    assert strategies == {"chunk"}
    assert not [each for each in messages if "changed since" in each]


@pytest.mark.usefixtures("short_lifetimes")
@pytest.mark.parametrize("loss", [torch.mean, torch.std])
def test_lifetimes_double_up_to_the_longest(loss, analyse):
    model, analysed = network(), []
    step = autobatch.train_step(model, exact=True)(lambda x: loss(model(x)))
    with inject_oom(model[0][0], above=4):
        for index in range(27):
            step(torch.randn(16, 4))
            analysed += [index] * (analyse.call_count - len(analysed))
    assert analysed == [0, 3, 8, 17, 26]


@pytest.mark.usefixtures("short_lifetimes")
def test_an_analysis_that_has_no_memory_leaves_the_earlier_one_standing(analyse):
    model, is_short = network(), False

    @autobatch.train_step(model, exact=True)
    def step(x):
        if is_short and len(x) < 4:
            raise oom()
        return model(x).square().mean()

    with inject_oom(model[0][0], above=4):
        for index in range(5):
            is_short = index > 0
            step(torch.randn(16, 4))
            assert (step.strategy, analyse.call_count) == ("accumulate", 1 + (index >= 3))


@pytest.mark.referee
def test_analysing_again_changes_no_bit_of_a_run_that_is_short_of_memory():
    def trained(lifetime, analyses_made):
        torch.manual_seed(0)
        model = nn.Sequential(network(256), nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        step = autobatch.train_step(model, optimizer)(lambda x: model(x).square().mean())
        with (
            mock.patch.object(kept_analysis, "_FIRST_LIFETIME", lifetime),
            mock.patch.object(analyses, "analyse", side_effect=analyses.analyse) as analyse,
            referee.capacity(referee.live() + 5 * 2**20),
        ):
            for _ in range(6):
                step(torch.randn(4096, 4))
        assert (step.stats.recoveries, step.stats.split_steps, analyse.call_count) == (1, 6, analyses_made)
        return weights(model)

    assert_identical(trained(1, 3), trained(128, 1))


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, y):
        return y.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient - gradient.mean(0)


@pytest.mark.usefixtures("short_lifetimes")
@pytest.mark.parametrize(("is_removed", "strategy"), [(False, "chunk"), (True, "accumulate")])
def test_rows_that_agree_do_not_outweigh_rows_that_were_seen_to_differ(is_removed, strategy, analyse):
    def loss(model, x, is_centred):
        return (CentredGradient.apply(model(x)).sin() if is_centred else model(x).cos()).mean()

    model = network()
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda *given: loss(model, *given))
    with inject_oom(model[0][0], above=4) as fault:
        for index, batch in enumerate(torch.randn(5, 16, 4)):
            given = batch[:1].repeat(16, 1) if index == 3 else batch, not (is_removed and index >= 3)
            step(*given)
            loss(plain, *given).backward()
    assert (bool(fault.fired), analyse.call_count, step.strategy) == (True, 2, strategy)
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    ("errors", "strategies"),
    [
        ([0, 0.003, 0, 0.003], ["accumulate"] * 4),
        ([0, 0.003, 0.003, 0], ["accumulate", "accumulate", "chunk", "accumulate"]),
        ([0, 0.1, 0, 0], ["accumulate", "chunk", "chunk", "chunk"]),
    ],
    ids=["slight now and then", "slight twice in a row", "large once"],
)
def test_one_slight_difference_passes_for_rounding(errors, strategies, monkeypatch):
    monkeypatch.setattr(kept_analysis, "_FIRST_LIFETIME", 0)
    monkeypatch.setattr(kept_analysis, "_LONGEST_LIFETIME", 0)
    model, seen = network(), []

    @autobatch.train_step(model, exact=True)
    def step(x, error):
        y = model(x).clone()
        y.register_hook(lambda gradient: gradient * (1 + error * (len(x) == 2)))
        return y.square().mean()

    with inject_oom(model[0][0], above=4):
        for error in errors:
            step(torch.randn(16, 4), float(error))
            seen.append(step.strategy)
    assert seen == strategies


@pytest.mark.usefixtures("short_lifetimes")
def test_a_row_that_raises_on_its_own_does_not_end_accumulation(analyse):
    model, batch = network(), torch.rand(16, 4) + 1
    step = autobatch.train_step(model, exact=True)(lambda x: model(x).sum() / int((x > 0).sum()) * (1 / bool(x.any())))
    with inject_oom(model[0][0], above=4), logged(logging.WARNING) as messages:
        for index in range(5):
            batch[-1] *= index < 3
            step(batch)
            assert step.strategy == "accumulate"
    assert analyse.call_count == 2
    assert not [each for each in messages if "changed since" in each]
