"""Whether the search returns, raises or is interrupted, everything is as it was."""

import copy
import gc
import os
import random
import resource
import signal
import tempfile
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import autobatch
from autobatch.state.backup import Backup
from autobatch.testing import inject_oom
from tests.checks import assert_identical, gradients, seed_everything, state_of, weights
from tests.rigs import card, referee
from tests.workloads import ON_GPU, SMALL


class Noisy(Dataset):
    """Draws from every kind of generator."""

    def __init__(self):
        self.own = numpy.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = random.random() + numpy.random.randn() + self.own[0].random() + self.own[1].random()
        return torch.randn(8) + torch.randn(8, generator=self.own[2]) + noise, index % 3


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.history = 0, []
        self.register_buffer("running", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.history.append(len(x))
        self.running = self.running + x.detach().mean()
        return x / (1 + self.calls + len(self.history)) + self.running


class Run:
    def __init__(self, steps_before, lazy=False, device="cpu"):
        seed_everything(0)
        first = nn.LazyLinear(16) if lazy else nn.Linear(8, 16)
        frozen = nn.BatchNorm1d(16).eval()
        self.model = nn.Sequential(first, nn.BatchNorm1d(16), nn.Dropout(), Annealed(), frozen, nn.Linear(16, 3))
        self.model.to(device)
        self.device = device
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        self.scaler = torch.amp.GradScaler(device, growth_interval=2)
        self.loader = DataLoader(Noisy(), 8, shuffle=True, generator=torch.Generator().manual_seed(1))
        self.train(steps_before)

    def step(self, batch):
        self.optimizer.zero_grad()
        self.scaler.scale(F.cross_entropy(self.model(batch[0].to(self.device)), batch[1].to(self.device))).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()

    def train(self, steps):
        for _, batch in zip(range(steps), self.loader, strict=False):
            self.step(batch)

    def state(self):
        return state_of(self.model, self.optimizer, self.scheduler, self.scaler)


SEARCHES = {
    "inferred": lambda run: {},
    "optimizer": lambda run: {"optimizer": run.optimizer},
    "whole step": lambda run: {"step": run.step},
    "eval": lambda run: {"mode": "eval"},
}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("steps_before", "lazy"), [(0, False), (3, False), (0, True)])
def test_training_after_a_search_is_bit_identical(search, steps_before, lazy):
    undisturbed = Run(steps_before, lazy)
    undisturbed.train(4)
    expected = undisturbed.state()

    run = Run(steps_before, lazy)
    with inject_oom(run.model[1], above=20, phase="forward" if search == "eval" else "backward") as fault:
        assert autobatch.find_batch_size(run.model, run.loader, headroom=0, **SEARCHES[search](run)) == 20
    assert fault.fired
    run.train(4)
    assert_identical(run.state(), expected)


@pytest.mark.parametrize("error", [ValueError("the user's own"), KeyboardInterrupt()])
@pytest.mark.parametrize("failing_call", [1, 2, 6])
def test_an_error_passes_through_with_state_restored(error, failing_call, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run, calls = Run(2), []
    before, held = run.state(), [p.grad for p in run.model.parameters()]

    def step(batch):
        run.step(batch)
        calls.append(None)
        if len(calls) == failing_call:
            raise error

    with pytest.raises(type(error)) as raised:
        autobatch.tune(run.model, run.loader, step=step)
    assert raised.value is error
    assert_identical(run.state(), before)
    assert all(p.grad is gradient for p, gradient in zip(run.model.parameters(), held, strict=True))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("interrupted_restore", range(1, 12))
def test_an_interrupt_while_restoring_does_not_stop_the_restoring(interrupted_restore):
    run, calls, restore = Run(2), [], Backup.restore
    before = run.state()

    def interrupted(backup):
        calls.append(None)
        if len(calls) == interrupted_restore:
            signal.raise_signal(signal.SIGINT)
        restore(backup)

    with mock.patch.object(Backup, "restore", interrupted), pytest.raises(KeyboardInterrupt):
        autobatch.tune(run.model, run.loader, step=run.step, max_batch_size=8)
    assert_identical(run.state(), before)


def test_what_only_the_step_knows_of_is_restored():
    generator, critic = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    average = torch.optim.swa_utils.AveragedModel(generator)
    perturbation = torch.zeros(8, requires_grad=True)
    optimizers = [torch.optim.Adam([*generator.parameters(), perturbation]), torch.optim.SGD(critic.parameters(), 1.0)]
    everything = nn.ModuleList([generator, critic, average])
    before = state_of(everything, *optimizers)

    def step(batch):
        critic(generator(batch + perturbation)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        average.update_parameters(generator)

    report = autobatch.tune(generator, [torch.ones(16, 8).cumsum(0)], step=step)
    assert_identical(state_of(everything, *optimizers), before)
    assert not perturbation.any()
    assert perturbation.grad is None
    assert not any("AdamW" in note for note in report.notes)


def test_an_optimizer_out_of_reach_is_restored():
    class Opaque:
        __slots__ = ("optimizer",)

    model, holder, extra = nn.Linear(2, 2), Opaque(), nn.Parameter(torch.ones(2))
    holder.optimizer = torch.optim.Adam([*model.parameters(), extra])

    def step(batch):
        model(batch * holder.optimizer.param_groups[0]["params"][-1]).sum().backward()
        holder.optimizer.step()

    autobatch.tune(model, [torch.ones(8, 2)], step=step)
    assert not holder.optimizer.state
    assert extra.tolist() == [1, 1]
    assert extra.grad is None


def test_lbfgs_history_sparse_gradients_and_tied_weights_are_restored():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[1].weight
    optimizers = [torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.9), torch.optim.LBFGS(model[1:].parameters())]
    batch = torch.arange(8)

    def closure():
        model.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        return loss

    optimizers[1].step(closure)
    optimizers[0].step()
    before = state_of(model, *optimizers)
    assert autobatch.find_batch_size(model, [batch], optimizer=optimizers) == 8
    assert_identical(state_of(model, *optimizers), before)
    assert model[2].weight is model[1].weight


def test_a_read_only_mapped_buffer_is_left_alone(tmp_path):
    numpy.save(tmp_path / "table.npy", numpy.ones(2048, numpy.float32))
    model = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="not writable"):
        model.register_buffer("table", torch.from_numpy(numpy.load(tmp_path / "table.npy", mmap_mode="r")))
    assert autobatch.find_batch_size(model, [torch.ones(8, 2)]) == 8
    assert model.table.sum() == 2048


def test_process_wide_settings_are_put_back(capfd):
    def process_state():
        return resource.getrlimit(resource.RLIMIT_DATA), dict(os.environ), torch.autograd.backward

    run = Run(1)
    before = process_state()
    with torch.no_grad():
        autobatch.tune(run.model, run.loader, step=run.step)
        assert not torch.is_grad_enabled()
    assert process_state() == before
    assert capfd.readouterr() == ("", "")


def test_the_users_profiler_keeps_recording():
    work = SMALL["heavy-mlp"][0]()
    limit = autobatch.tune(work.model, work.loader(), max_batch_size=1000).peak_bytes
    with torch.profiler.profile() as profiler:
        found = autobatch.find_batch_size(work.model, work.loader(), memory_limit=limit, headroom=0)
        torch.ones(3).cumprod(0)
    assert found == pytest.approx(1000, rel=0.05)
    assert any(event.name == "aten::cumprod" for event in profiler.events())


@pytest.mark.referee
def test_memory_returns_to_its_level_after_real_failures():
    work = SMALL["transformer"][0]()
    work.loss(next(iter(work.loader()))).backward()
    gc.collect()
    held, refused = referee.live(), referee.refused()
    with referee.capacity(held + SMALL["transformer"][1]):
        report = autobatch.tune(work.model, work.loader(), start=400)
    assert referee.refused() > refused
    assert referee.live() == held
    assert not report.trials[0].fits


@pytest.mark.cuda
def test_the_gpu_is_left_as_it_was():
    work = ON_GPU["heavy-mlp"][0]()
    for parameter in work.model.parameters():
        parameter.grad = torch.randn(parameter.shape).cuda()
    card.fresh()
    torch.cuda.set_per_process_memory_fraction(fraction := 3 * card.GiB / torch.cuda.mem_get_info()[1])

    def state():
        values = [tensor.cpu() for tensor in (*work.model.parameters(), *(p.grad for p in work.model.parameters()))]
        return torch.cuda.memory_allocated(), torch.cuda.get_rng_state(), values

    try:
        before = state()
        report = autobatch.tune(work.model, work.loader(), start=30_000)
        assert not report.trials[0].fits
        assert report.limit_bytes == pytest.approx(3 * card.GiB)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
        assert_identical(state(), before)
        assert not torch._C._cuda_isHistoryEnabled()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.cuda
@pytest.mark.skipif(not card.is_real(), reason="the dry GPU computes no values; the CPU test covers this")
def test_training_on_a_real_gpu_after_a_search_is_bit_identical():
    results = []
    for searches in (False, True):
        run = Run(2, device="cuda")
        if searches:
            autobatch.tune(run.model, run.loader, step=run.step)
        run.train(4)
        results.append(copy.deepcopy((weights(run.model), gradients(run.model))))
    assert_identical(*results)
