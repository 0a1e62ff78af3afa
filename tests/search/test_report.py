"""Where the memory went."""

import gc

import matplotlib
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from tests.rigs import card, referee
from tests.workloads import ON_GPU, SMALL, MiB


def parts_total(report):
    return sum(report.breakdown.model_dump(exclude={"other_processes_bytes"}).values())


@pytest.mark.referee
@pytest.mark.parametrize("name", SMALL)
def test_the_parts_add_up_and_another_limit_is_forecast(name):
    work, room = SMALL[name][0](), SMALL[name][1]
    gc.collect()
    report, larger = (
        autobatch.tune(work.model, work.loader(), loss_fn=work.loss_fn, memory_limit=referee.live() + k * room)
        for k in (1, 2)
    )
    weights = sum(parameter.nbytes for parameter in work.model.parameters())
    assert parts_total(report) == pytest.approx(referee.peak_of(lambda: work.train(report.batch_size)), rel=0.02)
    assert report.breakdown.parameters_bytes == report.breakdown.gradients_bytes == weights
    assert report.breakdown.optimizer_bytes == pytest.approx(2 * weights, abs=200)
    assert report.forecast(larger.limit_bytes) == pytest.approx(larger.batch_size, rel=0.03)
    assert report.forecast("1KiB") == 0
    assert report.advice == []


@pytest.mark.cuda
@pytest.mark.whole_card
def test_on_the_gpu_the_parts_add_up_and_a_larger_card_is_forecast():
    work = ON_GPU["gpt2"][0]()
    card.fresh()
    report, larger = (autobatch.tune(work.model, work.loader(), memory_limit=limit) for limit in ("8GiB", "24GiB"))
    assert parts_total(report) == pytest.approx(report.peak_bytes, rel=0.02)
    assert report.forecast("24GiB") == pytest.approx(larger.batch_size, rel=0.1)
    assert next(iter(report.activations_by_module)) == "lm_head (Linear)"


def test_the_modules_that_hold_most_are_named_with_repeated_blocks_as_one():
    blocks = [
        nn.Sequential(nn.Linear(4, 1000), nn.GELU(), nn.Linear(1000, 4), nn.Linear(4, 100), nn.Linear(100, 4))
        for _ in range(3)
    ]
    report = autobatch.tune(nn.Sequential(*blocks), DataLoader(torch.ones(50, 4)))
    first_three = dict(list(report.activations_by_module.items())[:3])
    assert first_three == {"*.0 (Linear)": 600_000, "*.1 (GELU)": 600_000, "*.3 (Linear)": 60_000}
    assert "*.1 (GELU)" in str(report)


@pytest.mark.referee
@pytest.mark.parametrize("is_enforced", [True, False])
def test_when_nothing_fits_it_says_how_much_is_missing(is_enforced):
    work = SMALL["heavy-mlp"][0]()
    needed = referee.peak_of(lambda: work.train(1))
    limit = referee.live() + MiB
    with (
        referee.capacity(limit if is_enforced else 2**60),
        pytest.raises(autobatch.NothingFitsError, match="more is needed") as raised,
    ):
        autobatch.find_batch_size(work.model, work.loader(), memory_limit=limit, headroom=0)
    report = raised.value.report
    assert 0.99 * (needed - limit) < report.missing_bytes <= 1.001 * (needed - limit)
    assert "optimizer state" in str(raised.value)
    assert autobatch.explain(work.model, raised.value) is report


def test_the_plot_shows_forecast_trials_limit_and_speed():
    matplotlib.use("agg")
    work = SMALL["contrastive"][0]()
    limit = autobatch.tune(work.model, work.loader(), max_batch_size=500).peak_bytes
    report = autobatch.tune(
        work.model, work.loader(), memory_limit=limit, headroom=0, objective="fastest", timing_seconds=0.2
    )
    lines = {line.get_label(): line for axes in report.plot().axes for line in axes.lines}
    assert set(lines) == {"forecast", "fits", "limit", "samples a second"}
    assert list(lines["fits"].get_xdata()) == [trial.batch_size for trial in report.trials]


def test_progress_shows_only_when_asked_or_on_a_terminal(capsys):
    autobatch.find_batch_size(nn.Linear(4, 1), [torch.ones(9, 4)], progress=True)
    assert "Found batch size 9" in capsys.readouterr().err
