"""Bounds on the answer, and bad input."""

import pickle

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, state_of


def loader(samples=100, **options):
    return DataLoader(torch.randn(samples, 4), 8, **options)


@pytest.mark.parametrize(
    ("options", "expected", "limited_by"),
    [
        ({}, 100, "data"),
        ({"max_batch_size": 1}, 1, "max_batch_size"),
        ({"max_batch_size": numpy.int64(33)}, 33, "max_batch_size"),
        ({"multiple_of": 8}, 96, "data"),
        ({"min_batch_size": 100}, 100, "data"),
        ({"start": 64}, 64, "start"),
        ({"start": 512}, 100, "data"),
    ],
)
@pytest.mark.parametrize("drop_last", [False, True])
def test_says_which_bound_stopped_it(options, expected, limited_by, drop_last):
    report = autobatch.tune(nn.Linear(4, 2), loader(drop_last=drop_last), **options)
    assert (report.batch_size, report.limited_by) == (expected, limited_by)
    assert (report.trials[-1].batch_size, report.trials[-1].fits) == (expected, True)


def test_headroom_comes_out_of_the_size_when_no_figure_shows_the_limit():
    model = nn.Linear(4, 2)
    with inject_oom(model, above=60) as fault:
        report = autobatch.tune(model, loader(), headroom=0.1)
    assert fault.fired
    assert (report.largest_passed, report.batch_size, report.limited_by) == (60, 54, "out_of_memory")


def test_searching_again_after_unfreezing_runs_real_batches():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    with inject_oom(model[0], phase="backward", above=20) as fault:
        assert autobatch.find_batch_size(model, loader(), headroom=0) == 100
        model.requires_grad_(True)
        assert autobatch.find_batch_size(model, loader(), headroom=0) == 20
    assert fault.fired


def test_nothing_fits_carries_the_error_and_the_report():
    model = nn.Linear(4, 2)
    with (
        inject_oom(model, above=0),
        pytest.raises(autobatch.NothingFitsError, match=r"batch of 1 .*injected") as raised,
    ):
        autobatch.find_batch_size(model, loader())
    assert [trial.batch_size for trial in raised.value.report.trials] == [2, 1]
    assert pickle.loads(pickle.dumps(raised.value)).report == raised.value.report


def test_a_limit_below_the_model_is_named():
    with pytest.raises(autobatch.NothingFitsError, match=r"fits in 1\.00 KiB\. Its peak was"):
        autobatch.find_batch_size(nn.Linear(4, 200), loader(), memory_limit="1KiB", headroom=0)


def test_too_small_for_batch_norm_is_not_taken_for_too_large():
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    assert autobatch.find_batch_size(model, loader()) == 100
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        autobatch.find_batch_size(model, loader(1))
    with inject_oom(model[0], above=1), pytest.raises(autobatch.NothingFitsError, match=r"(?s)per channel.*injected"):
        autobatch.find_batch_size(model, loader())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loader": DataLoader(torch.ones(0, 4))}, "empty"),
        ({"loader": []}, "empty"),
        ({"loader": TensorDataset(torch.ones(3, 4))}, r"DataLoader\(dataset\)"),
        ({"loader": torch.ones(3, 4)}, r"\[batch\]"),
        ({"loader": None}, "NoneType"),
        ({"model": lambda x: x}, "torch.nn.Module"),
        ({"model": nn.Linear(4, 2, device="meta")}, "weight is on the meta device"),
        ({"model": nn.Linear(4, 2).requires_grad_(False)}, 'mode="eval"'),
        ({"mode": "test"}, "mode='test'"),
        ({"headroom": 5}, "headroom=5.*less than 1"),
        ({"start": 0}, "start=0"),
        ({"max_batch_size": 2.5}, "max_batch_size=2.5"),
        ({"multiple_of": True}, "multiple_of=True"),
        ({"min_batch_size": 9, "max_batch_size": 15, "multiple_of": 8}, "15 is below 16"),
        ({"min_batch_size": 101}, "has 100 samples"),
        ({"memory_limit": "lots"}, "memory_limit='lots'"),
        ({"optimizer": torch.optim.Adam}, "the class Adam"),
        ({"step": "train"}, "step must be a function"),
        ({"step": print, "loss_fn": print}, "not both"),
        ({"loss_fn": print}, r"\(input, target\)"),
        ({"step": lambda batch: batch.requires_grad_() * 2}, r"one number.*\(2, 4\)"),
        ({"lengths": [1, 2]}, "2 entries.*100 samples"),
        ({"lengths": [1.5] * 100}, "integer"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, cause):
    model = nn.Linear(4, 2)
    arguments = {"model": model, "loader": loader(), **options}
    before = state_of(model)
    with pytest.raises(autobatch.AutobatchError, match=cause) as raised:
        autobatch.find_batch_size(**arguments)
    assert isinstance(raised.value, ValueError)
    assert_identical(state_of(model), before)
