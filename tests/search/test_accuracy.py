"""The answer against ground truth: bisection under the referee, and plain training on the GPU."""

import gc
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import autobatch
from tests.rigs import card, referee
from tests.rigs.card import GiB
from tests.workloads import ON_GPU, SMALL, MiB, SampleCounter, Workload, largest_passing, survives


@pytest.mark.referee
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("is_told", "share", "steps", "errors"), [(True, 0.98, 3, 1), (False, 0.95, 7, 5)])
def test_reaches_the_true_size_cheaply(name, is_told, share, steps, errors):
    build, room = SMALL[name]
    work = build()
    gc.collect()
    capacity = referee.live() + room
    with referee.capacity(capacity):
        true = largest_passing(lambda size: survives(work.train, size), len(work.dataset))
        counter, refused = SampleCounter(work.model), referee.refused()
        found = autobatch.find_batch_size(
            work.model, work.loader(), loss_fn=work.loss_fn, headroom=0, memory_limit=capacity if is_told else None
        )
    assert 50 < true < len(work.dataset)
    assert share * true <= found <= true
    assert counter.samples <= steps * true
    assert referee.refused() - refused <= errors


@pytest.mark.referee
@pytest.mark.parametrize("name", SMALL)
def test_a_limit_that_nothing_enforces_is_kept_with_headroom(name):
    build, room = SMALL[name]
    work = build()
    gc.collect()
    limit = referee.live() + room
    report = autobatch.tune(work.model, work.loader(), loss_fn=work.loss_fn, memory_limit=limit)
    peak = referee.peak_of(lambda: work.train(report.batch_size, steps=5))
    assert 0.92 * limit <= peak <= 0.951 * limit
    assert report.peak_bytes == pytest.approx(peak, rel=1e-3)
    assert report.limited_by == "memory_limit"


@pytest.mark.referee
def test_memory_that_is_flat_among_tiny_batches_needs_no_bisection():
    class PadsRows(torch.nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            return F.pad(outputs, (0, 0, 0, -len(inputs) % 8)).tanh()[: len(inputs)]

    work = Workload(PadsRows(64, 512), TensorDataset(torch.randn(8192, 64), torch.randint(10, (8192,))))
    gc.collect()
    with referee.capacity(capacity := referee.live() + 16 * MiB):
        true = largest_passing(lambda size: survives(work.train, size), len(work.dataset))
        counter = SampleCounter(work.model)
        found = autobatch.find_batch_size(work.model, work.loader(), step=work.loss, headroom=0, memory_limit=capacity)
    assert 0.98 * true <= found <= true
    assert counter.samples <= 4 * true


@pytest.mark.referee
def test_start_descends_through_real_failures():
    work = SMALL["conv"][0]()
    with referee.capacity(referee.live() + SMALL["conv"][1]):
        true = largest_passing(lambda size: survives(work.train, size), 2000)
        refused = referee.refused()
        report = autobatch.tune(work.model, work.loader(), start=1024, headroom=0)
    assert referee.refused() > refused
    assert (report.trials[0].batch_size, report.trials[0].fits) == (1024, False)
    assert not any(trial.is_probe for trial in report.trials)
    assert 0.95 * true <= report.batch_size <= true


@pytest.mark.referee
def test_the_users_own_gradients_are_not_counted_twice():
    work = SMALL["heavy-mlp"][0]()
    limit = referee.live() + SMALL["heavy-mlp"][1]
    without = autobatch.find_batch_size(work.model, work.loader(), memory_limit=limit)
    work.loss(next(iter(work.loader()))).backward()
    assert autobatch.find_batch_size(work.model, work.loader(), memory_limit=limit) == without


@pytest.mark.referee
def test_a_first_step_that_takes_more_than_the_rest_is_counted():
    work = SMALL["contrastive"][0]()

    def initialize_from_data(module, inputs):
        if not hasattr(module, "spread"):
            module.spread = float(inputs[0].repeat(1, 64).std())

    work.model.register_forward_pre_hook(initialize_from_data)
    limit = referee.live() + 8 * MiB
    size = autobatch.find_batch_size(work.model, work.loader(), memory_limit=limit, headroom=0)
    work.loss_fn = F.cross_entropy
    work.dataset.tensors[1].zero_()
    assert 0.95 * limit < referee.peak_of(lambda: work.train(size)) <= limit


@pytest.mark.referee
def test_an_optimizer_made_for_each_batch_is_not_kept_alive():
    model = torch.nn.Linear(256, 1).requires_grad_(False)

    def perturb(batch):
        optimizer = torch.optim.Adam([inputs := batch.clone().requires_grad_()])
        model(inputs).sum().backward()
        optimizer.step()

    rows = torch.ones(1, 256).expand(10_000, -1)
    limit = referee.live() + 8 * MiB
    size = autobatch.find_batch_size(model, [rows], step=perturb, memory_limit=limit, headroom=0)
    assert 0.98 * limit <= referee.peak_of(lambda: perturb(rows[:size].clone())) <= limit


@pytest.mark.referee
def test_garbage_is_collected_only_where_there_is_enough_to_matter():
    work = SMALL["conv"][0]()
    options = {"memory_limit": referee.live() + SMALL["conv"][1]}
    with mock.patch("gc.collect", side_effect=gc.collect) as collect:
        clean = autobatch.find_batch_size(work.model, work.loader(), **options)
        assert not collect.called
        cycle = [torch.empty(8 * MiB, dtype=torch.uint8)]
        cycle.append(cycle)
        gc.collect()  # into the oldest generation, where it would stay for long
        del cycle
        assert autobatch.find_batch_size(work.model, work.loader(), **options) == clean


@pytest.mark.referee
def test_a_frozen_collector_hides_neither_model_nor_data():
    work = SMALL["heavy-mlp"][0]()
    options = {"memory_limit": referee.live() + SMALL["heavy-mlp"][1]}
    expected = autobatch.find_batch_size(work.model, work.loader(), **options)
    gc.freeze()
    assert autobatch.find_batch_size(work.model, work.loader(), **options) == pytest.approx(expected, rel=0.005)


@pytest.mark.referee
def test_a_model_that_loops_over_samples_is_bracketed():
    work = SMALL["conv"][0]()
    work.model.eval().train = lambda mode=True: None

    def step(batch):
        return sum(work.loss((x[None], y[None])) for x, y in zip(*batch, strict=True))

    report = autobatch.tune(work.model, work.loader(), step=step, memory_limit=referee.live() + 4 * 2**20, headroom=0)
    assert 0.9 * report.limit_bytes <= report.peak_bytes <= report.limit_bytes


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.whole_card
@pytest.mark.parametrize("name", ON_GPU)
@pytest.mark.parametrize("share_left", [1, 0.5])
def test_the_size_lasts_on_a_gpu(name, share_left):
    build, card_bytes = ON_GPU[name]
    work = build()
    work.train(2)  # loads the kernels, which take memory on a real card

    def lasts(batch_size, steps):
        card.fresh()
        return survives(work.train, batch_size, steps)

    with card.leaving(card_bytes * share_left):
        report = autobatch.tune(work.model, work.loader())
        assert len(report.trials) <= (8 if card.IS_DRY else 14)  # cuDNN's workspaces do not follow the forecast
        assert lasts(report.batch_size, 20)
        # A real card's kernels keep more workspace, and the headroom is a larger share of what is left for samples.
        beyond = int(report.batch_size / (0.85 if card.IS_DRY else 0.8)) + 1
        assert not any(lasts(int(beyond * factor), 20) for factor in (1, 1.03, 1.06))
    assert report.limited_by == "device_memory"
    assert report.breakdown.other_processes_bytes > torch.cuda.mem_get_info()[1] - card_bytes - GiB
