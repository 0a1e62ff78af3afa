"""A `custom_step` that fails after it has changed its weights, by an update or by hand."""

import copy
import logging
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.state.backup import Backup
from autobatch.testing import inject_oom, memory_limit
from tests.checks import assert_within_rounding, logged, reset_accelerate
from tests.guard.twins import batch_of, classify, mlp

STANDS = "there is no copy to put back. The update is not repeated"


class Run:
    """A model and an optimizer. Each method is a step, and calls the model at least twice."""

    def __init__(self, optimizer=torch.optim.Adam):
        torch.manual_seed(0)
        self.model = mlp(nn.BatchNorm1d(16))
        self.model[0].bias = None  # its gradient is only rounding, which Adam would blow up
        self.optimizer = optimizer(self.model.parameters(), 0.05)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)

    def backward(self, batch):
        self.optimizer.zero_grad()
        classify(self.model, batch).backward()

    def proximal(self, batch):
        old = None
        for _ in range(3):
            scores = self.model(batch[0])
            old = scores.detach() if old is None else old
            (F.cross_entropy(scores, batch[1]) + F.mse_loss(scores, old)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def scheduled(self, batch):
        for _ in range(3):
            self.backward(batch)
            self.optimizer.step()
            self.scheduler.step()

    def decayed(self, batch):
        for _ in range(3):
            self.backward(batch)
            self.optimizer.step()
            for parameter in self.model.parameters():
                parameter.data.mul_(0.9)

    def sharpness_aware(self, batch, move):
        self.backward(batch)
        before = [parameter.detach().clone() for parameter in self.model.parameters()]
        with torch.no_grad():
            for parameter in self.model.parameters():
                move(parameter, 0.1 * parameter.grad.sign())
        self.backward(batch)
        for parameter, old in zip(self.model.parameters(), before, strict=True):
            parameter.data = old
        self.optimizer.step()

    def moved_in_place(self, batch):
        self.sharpness_aware(batch, torch.Tensor.add_)

    def moved_through_data(self, batch):
        self.sharpness_aware(batch, lambda parameter, change: parameter.data.add_(change))

    def given_other_data(self, batch):
        self.sharpness_aware(batch, lambda parameter, change: setattr(parameter, "data", parameter + change))

    def updated_by_hand(self, batch):
        for _ in range(2):
            self.backward(batch)
            with torch.no_grad():
                for parameter in self.model.parameters():
                    parameter -= 0.1 * parameter.grad

    def scheduled_first(self, batch):
        self.optimizer.param_groups[0]["lr"] *= 0.8
        self.backward(batch)
        self.backward(batch)
        self.optimizer.step()

    def state(self):
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        rate = torch.tensor(self.optimizer.param_groups[0]["lr"])
        return [each.float() for each in (*self.model.state_dict().values(), *moments, rate)]


def train(name, failing_call, **options):
    """Beside an undisturbed twin, with an error in the second backward pass of one call."""
    run, twin = Run(), Run()
    step = autobatch.custom_step(run.model, run.optimizer, **options)(getattr(run, name))
    for call in range(4):
        with inject_oom(run.model if call == failing_call else nn.Identity(), phase="backward", after=1) as fault:
            step(batch_of(8, call))
        getattr(twin, name)(batch_of(8, call))
        assert fault.fired == (call == failing_call)
    return step, run, twin


@pytest.mark.parametrize("failing_call", [0, 2])
@pytest.mark.parametrize(
    "name", ["moved_in_place", "moved_through_data", "given_other_data", "updated_by_hand", "scheduled_first"]
)
def test_what_the_step_did_by_hand_is_put_back(name, failing_call):
    with logged(logging.WARNING) as log:
        step, run, twin = train(name, failing_call)
    assert_within_rounding(run.state(), twin.state())
    assert (step.stats.inexact_steps, [line for line in log if "no copy" in line]) == (0, [])


@pytest.mark.parametrize("failing_call", [0, 2])
@pytest.mark.parametrize("name", ["proximal", "scheduled", "decayed"])
def test_an_exact_step_undoes_its_updates(name, failing_call):
    step, run, twin = train(name, failing_call, exact=True)
    assert_within_rounding(run.state(), twin.state())
    assert step.stats.inexact_steps == 0


def test_an_update_that_stands_is_warned_of_and_counted_and_its_schedule_moves_once():
    with logged() as log:
        step, run, twin = train("scheduled", 2)
    assert (sum(STANDS in line for line in log), step.stats.inexact_steps) == (1, 1)
    assert run.scheduler.last_epoch == twin.scheduler.last_epoch
    assert_within_rounding(list(run.model.parameters()), list(twin.model.parameters()))


def test_once_a_copy_has_been_missed_it_is_kept_while_memory_is_short():
    step, run, twin = train("proximal", 3)
    twin.model.load_state_dict(run.model.state_dict())
    twin.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    with inject_oom(run.model, phase="backward", after=2) as fault:
        step(batch_of(4))
    twin.proximal(batch_of(4))
    assert (fault.fired, step.stats.inexact_steps) == (1, 1)
    assert_within_rounding(run.state(), twin.state())


class Counting(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1


class Hiding(torch.optim.SGD):
    def step(self):
        super().step()
        vars(self).setdefault("hidden", mock.Mock())()


@pytest.mark.parametrize("exact", [False, True])
def test_what_an_optimizer_counts_in_its_groups_stays_with_its_updates(exact):
    run = Run(Counting)
    with inject_oom(run.model, after=2) as fault:
        autobatch.custom_step(run.model, run.optimizer, exact=exact)(run.scheduled)(batch_of(8))
    assert (fault.fired, run.optimizer.param_groups[0]["count"], run.scheduler.last_epoch) == (1, 3, 3)


def test_an_optimizer_that_may_hide_state_is_never_made_to_repeat_an_update():
    run = Run(Hiding)
    step = autobatch.custom_step(run.model, run.optimizer, exact=True)(run.scheduled)
    step(batch_of(8))
    with inject_oom(run.model, after=2) as fault, logged() as log:
        step(batch_of(8))
    assert (fault.fired, run.optimizer.hidden.call_count) == (1, 6)
    assert any(STANDS in line for line in log)


@pytest.mark.parametrize("exact", [False, True])
def test_updates_that_end_the_step_cost_no_copy(exact):
    model = mlp()
    optimizers = [torch.optim.Adam(layer.parameters()) for layer in (model[0], model[2])]

    @autobatch.custom_step(model, *optimizers, exact=exact)
    def step(batch):
        (loss := classify(model, batch)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return 2 * loss

    with mock.patch.object(Backup, "_copy_of", autospec=True, side_effect=Backup._copy_of) as copies:
        step(batch_of(8))
        of_first_call = copies.call_count
        step(batch_of(8))
    assert copies.call_count == of_first_call == 4 * exact


def test_an_adversarial_step_whose_second_half_does_not_fit():
    def build():
        torch.manual_seed(0)
        maker = nn.Sequential(*(nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)) for _ in range(8)))
        judge = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 1))
        first, second = (torch.optim.SGD(each.parameters(), 0.5) for each in (judge, maker))

        def step(real):
            with torch.no_grad():
                fake = maker(torch.randn_like(real))
            (loss := F.softplus(judge(fake)).mean() + F.softplus(-judge(real)).mean()).backward()
            first.step()
            F.softplus(-judge(maker(torch.randn_like(real)))).mean().backward()
            second.step()
            first.zero_grad(), second.zero_grad()
            return loss.detach()

        return nn.ModuleList([maker, judge]), step

    batches = torch.randn(3, 512, 8)
    plain, plain_step = build()
    expected = [*map(plain_step, batches), *plain.state_dict().values()]
    models, function = build()
    step = autobatch.custom_step(models, exact=True)(function)
    with memory_limit("8MiB") as fault:
        actual = [*map(step, batches), *models.state_dict().values()]
    assert fault.fired
    assert_within_rounding(actual, expected)


def test_the_error_says_so_if_updates_stand():
    run = Run()
    step = autobatch.custom_step(run.model, run.optimizer)(run.scheduled)
    with inject_oom(run.model, after=1, above=0), pytest.raises(autobatch.NothingFitsError, match="so far stand"):
        step(batch_of(8))


def test_a_counter_that_moves_after_the_first_backward_pass_is_warned_of():
    run, updates = Run(), 0

    @autobatch.custom_step(run.model, run.optimizer)
    def step(batch):
        nonlocal updates
        run.backward(batch)
        updates += 1
        run.backward(batch)

    with inject_oom(run.model, after=1) as fault, logged() as log:
        step(batch_of(8))
    assert (fault.fired, sum("changes `updates`" in line for line in log)) == (1, 1)


def through_a_reference(run):
    update = run.optimizer.step

    def step(batch):
        for _ in range(2):
            run.backward(batch)
            update()

    return step


@pytest.mark.parametrize(("passes_before", "exact"), [(0, False), (2, False), (1, True), (3, True)])
def test_an_update_through_a_saved_reference_is_made_once(passes_before, exact):
    plain, guarded = Run(), Run()
    step = autobatch.custom_step(guarded.model, guarded.optimizer, exact=exact)(through_a_reference(guarded))
    with inject_oom(guarded.model[0], phase="backward", after=passes_before) as fault:
        for seed in range(2):
            step(batch_of(8, seed))
            through_a_reference(plain)(batch_of(8, seed))
    assert fault.fired
    assert_within_rounding(list(guarded.model.parameters()), list(plain.model.parameters()))


def test_one_that_can_be_neither_undone_nor_skipped_is_an_error():
    run = Run()
    step = autobatch.custom_step(run.model, run.optimizer)(through_a_reference(run))
    with (
        inject_oom(run.model[0], phase="backward", after=1),
        pytest.raises(autobatch.UpdateInterruptedError, match="saved reference"),
    ):
        step(batch_of(8))


@mock.patch.dict(os.environ)
def test_an_update_that_stands_is_skipped_under_accelerates_scaler():
    accelerate = pytest.importorskip("accelerate")
    reset_accelerate()

    def trained(is_guarded):
        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.scaler, first, second = torch.amp.GradScaler("cpu", 4.0), mlp(), mlp()
        optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (first, second)]
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
        *optimizers, schedule = accelerator.prepare(*optimizers, schedule)

        def step(batch):
            for model, optimizer in zip((first, second), optimizers, strict=True):
                accelerator.backward(classify(model, batch))
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()

        models = nn.ModuleList([first, second])
        run = autobatch.custom_step(models, *optimizers)(step) if is_guarded else step
        with inject_oom(second[0], phase="backward", after=0 if is_guarded else 99) as fault:
            for seed in range(3):
                run(batch_of(8, seed))
        assert fault.fired == is_guarded
        return list(models.parameters())

    try:
        assert_within_rounding(trained(is_guarded=True), trained(is_guarded=False))
    finally:
        reset_accelerate()
