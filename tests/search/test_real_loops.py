"""The size holds in the loop that people then run."""

import gc
import json
import random
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader

import autobatch
from tests.checks import assert_identical, logged, state_of
from tests.rigs import card, referee
from tests.workloads import SMALL, MiB, language_model


def wide(outputs=1):
    return nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, outputs))


def limit_of(mebibytes):
    gc.collect()
    return referee.live() + mebibytes * MiB


@pytest.mark.referee
def test_each_form_of_loss_gets_a_backward_pass_and_a_missing_one_is_named():
    model, loader = wide(), DataLoader(torch.randn(5000, 16))
    limit = limit_of(8)

    def search(wrap):
        return autobatch.tune(model, loader, step=lambda batch: wrap(model(batch).mean()), memory_limit=limit)

    plain = search(lambda loss: loss)
    for wrap in (lambda loss: {"a": loss, "b": loss}, lambda loss: {"a": loss, "accuracy": 0.5}):
        assert search(wrap).batch_size == pytest.approx(plain.batch_size, abs=1)
    with logged() as log:
        assert "returned no loss" in search(lambda loss: None).notes[0]
    assert any("returned no loss" in each for each in log)
    assert not search(lambda loss: torch.autograd.grad(loss, model[0].weight) and None).notes


def test_fake_tensors_are_refused():
    with FakeTensorMode(), pytest.raises(autobatch.InvalidArgumentError, match=r"autobatch\.estimate"):
        autobatch.tune(nn.Linear(2, 2), [torch.ones(4, 2)])


@pytest.mark.referee
@pytest.mark.parametrize("options", [{"accumulation_steps": 4}, {"effective_batch_size": 7200}])
def test_the_size_lasts_under_gradient_accumulation(options):
    work = SMALL["heavy-mlp"][0]()
    optimizer, limit = torch.optim.SGD(work.model.parameters()), limit_of(16)
    search = {"step": work.loss, "optimizer": optimizer, "memory_limit": limit, "headroom": 0}
    plain, report = (autobatch.tune(work.model, work.loader(), **search, **each) for each in ({}, options))

    def peak(size):
        work.model.zero_grad()
        return referee.peak_of(lambda: [work.loss(work.dataset[:size]).backward() for _ in range(2)])

    assert peak(report.batch_size) <= limit < peak(plain.batch_size)
    assert report.batch_size * report.accumulation_steps == options.get("effective_batch_size", 4 * report.batch_size)
    assert report.batch_size in [trial.batch_size for trial in report.trials if trial.fits]


def test_an_effective_batch_size_that_fits_whole_or_cannot_be_made():
    model, loader = wide(), DataLoader(torch.randn(100, 16))
    report = autobatch.tune(model, loader, effective_batch_size=48)
    assert (report.batch_size, report.accumulation_steps, report.limited_by) == (48, 1, "effective_batch_size")
    with pytest.raises(autobatch.InvalidArgumentError, match="effective_batch_size=49"):
        autobatch.tune(model, loader, effective_batch_size=49, multiple_of=2)


@pytest.mark.referee
def test_outputs_that_a_loop_keeps_are_given_a_size_that_holds():
    model, loader = wide(2048), DataLoader(torch.randn(5000, 16))
    optimizer, limit = torch.optim.SGD(model.parameters()), limit_of(64)
    report = autobatch.tune(
        model, loader, step=lambda x: model(x).square().mean(), optimizer=optimizer, memory_limit=limit
    )
    (size,) = re.findall(r"second set.* batch size of (\d+)", " ".join(report.notes))

    def loop():
        for _ in range(2):
            outputs = model(loader.dataset[: int(size)])
            outputs.square().mean().backward()
            optimizer.zero_grad()

    assert referee.peak_of(loop) <= limit


@pytest.mark.referee
@pytest.mark.parametrize("source", ["python", "torch"])
def test_a_random_cost_is_sized_by_the_dearest_draw(source):
    draw = {"python": lambda: random.randint(1, 6), "torch": lambda: int(torch.randint(1, 7, ()))}[source]
    model, loader = wide(), DataLoader(torch.randn(5000, 1, 16))
    limit, before = limit_of(16), state_of(model)

    def search(scale):
        return autobatch.tune(model, loader, step=lambda x: model(x.repeat(1, scale(), 1)).mean(), memory_limit=limit)

    varying, dearest = search(draw), search(lambda: 6)
    assert varying.batch_size == pytest.approx(dearest.batch_size, abs=1)
    assert ("dearest" in str(varying), "dearest" in str(dearest)) == (True, False)
    assert_identical(state_of(model), before)


def test_random_numbers_that_change_no_cost_are_not_reported():
    model, calls = wide(), []

    def step(batch):
        calls.append(len(batch))
        return model(batch * random.random()).mean()

    assert "dearest" not in str(autobatch.tune(model, DataLoader(torch.randn(64, 16)), step=step))
    assert len(calls) < 20


def test_importing_numpys_generator_is_not_a_draw():
    program = """
import sys, torch
from autobatch.state.rng import RandomGenerators
assert "numpy.random" not in sys.modules
before = RandomGenerators([]).positions_outside_torch()
import numpy.random
print(RandomGenerators([]).positions_outside_torch() == before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=100) == "True\n"


@pytest.mark.parametrize(("drop_last", "expected"), [(False, 9), (True, 10)])
def test_batch_norm_is_spared_a_last_batch_of_one(drop_last, expected):
    model, loader = (
        nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)),
        DataLoader(torch.randn(41, 16), 3, drop_last=drop_last),
    )
    assert autobatch.find_batch_size(model, loader, max_batch_size=10) == expected


def test_an_error_in_a_trial_says_what_was_tried():
    def even(batch):
        assert len(batch) % 2 == 0, "Batch size should be even"
        return model(batch).mean()

    model = wide()
    with pytest.raises(AssertionError) as raised:
        autobatch.tune(model, DataLoader(torch.randn(40, 16)), step=even)
    assert re.search("batch of 3\\..*multiple_of=", raised.value.__notes__[0])
    with pytest.raises(RuntimeError) as raised:
        autobatch.tune(model, [(torch.randn(4, 3), torch.randn(4))])
    assert re.search(r"model\(batch\[0\]\).*step=", raised.value.__notes__[0])


@pytest.mark.referee
def test_when_activations_do_not_fit_the_real_need_is_given():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(40)))
    loader, optimizer = DataLoader(torch.randn(8, 2048, 64)), torch.optim.SGD(model.parameters())
    needed = referee.peak_of(lambda: model(loader.dataset[:1]).mean().backward())
    model.zero_grad()
    limit, before = limit_of(4), state_of(model, optimizer)

    def failure():
        with referee.capacity(limit), pytest.raises(autobatch.NothingFitsError) as raised:
            autobatch.tune(
                model, loader, step=lambda x: model(x).mean(), optimizer=optimizer, memory_limit=limit, headroom=0
            )
        return raised.value

    error = failure()
    assert error.report.missing_bytes == pytest.approx(needed - limit, rel=0.05)
    assert (error.report.forecast(needed * 1.05), str(error).count("allocate memory)")) == (1, 1)
    assert "checkpoint" in [each.kind for each in error.report.advice]
    assert_identical(state_of(model, optimizer), before)
    with autobatch.checkpoint_activations(model):
        assert "checkpoint" not in [each.kind for each in failure().report.advice]


@pytest.mark.slow
@pytest.mark.cuda
def test_a_full_fine_tune_that_does_not_fit_gets_advice_with_figures():
    work = language_model("mistral", 512, "cuda", num_hidden_layers=4)
    weights = sum(parameter.nbytes for parameter in work.model.parameters())
    with pytest.raises(autobatch.NothingFitsError) as raised:
        autobatch.tune(work.model, work.loader(), memory_limit="6GiB", headroom=0)
    report = raised.value.report
    assert report.missing_bytes == pytest.approx(5 * weights - 6 * card.GiB, rel=0.05)
    assert {"lora", "shard", "lighter_optimizer", "offload_optimizer"} <= {each.kind for each in report.advice}
    assert str(raised.value).count("CUDA out of memory") == 1
    assert report.forecast("80GiB") > 1


def cached(path, **options):
    return autobatch.tune(nn.Linear(4, 2), DataLoader(torch.ones(40, 4)), cache=path, **options)


@pytest.mark.parametrize("size", [-4, 7, 36, 4000])
def test_a_cached_size_that_the_keywords_forbid_is_ignored(size, tmp_path):
    path, options = tmp_path / "cache.json", {"max_batch_size": 32, "multiple_of": 4}
    cached(path, **options)
    path.write_text(path.read_text().replace('"batch_size":32,"limited_by"', f'"batch_size":{size},"limited_by"'))
    with logged() as log:
        assert cached(path, **options).batch_size == 32
    assert f"the size {size}," in log[0]


def test_a_cache_with_a_byte_order_mark_behind_a_link(tmp_path):
    link, target = tmp_path / "link.json", tmp_path / "target.json"
    link.symlink_to(target)
    cached(link)
    target.write_text(target.read_text(), encoding="utf-8-sig")
    assert "from the cache" in cached(link).notes[-1]
    cached(link, max_batch_size=3)
    assert (link.is_symlink(), len(json.loads(target.read_text())["reports"])) == (True, 2)


@pytest.mark.cuda
def test_cuda_graphs_are_not_replayed_for_micro_batches():
    """A replay would overwrite the last micro-batch's outputs and gradients."""
    from torch._inductor import cudagraph_trees

    model, runs = nn.Linear(4, 1).cuda(), []
    compiled = torch.compile(model, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    step = autobatch.train_step(compiled, weight="rows", micro_batch_size=2)(lambda batch: compiled(batch).mean())
    with mock.patch.object(cudagraph_trees, "get_manager", lambda *_, **__: object()):
        step(torch.ones(8, 4, device="cuda"))
    assert (step.micro_batch_size, runs) == (2, [])


@pytest.mark.cuda
@pytest.mark.whole_card
def test_a_card_that_would_spill_into_host_memory_is_capped():
    model, fractions = nn.Linear(4, 1).cuda(), []
    step = autobatch.infer_step(model)(lambda batch: fractions.append(torch.cuda.get_per_process_memory_fraction()))
    with card.leaving(4 * card.GiB), mock.patch("platform.release", lambda: "6.6-microsoft-standard-WSL2"):
        step(torch.ones(1))
    assert fractions[0] * torch.cuda.mem_get_info()[1] == pytest.approx(4 * card.GiB, rel=0.01)


def test_a_paged_optimizer_is_measured_with_ordinary_state():
    model, seen = wide(), []
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.is_paged = True
    optimizer.register_step_pre_hook(lambda *_: seen.append(optimizer.is_paged))
    autobatch.tune(model, [torch.ones(4, 16)], optimizer=optimizer)
    assert (set(seen), optimizer.is_paged) == ({False}, True)


def test_the_plot_shows_the_headroom(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    report = autobatch.Report(batch_size=1, limited_by="data", limit_bytes=100 * MiB, headroom=0.1)
    (band,) = report.plot().axes[0].patches
    assert (band.get_label(), band.get_y(), band.get_height()) == ("headroom", 90, 10)
