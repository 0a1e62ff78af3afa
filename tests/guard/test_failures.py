"""A failed attempt leaves nothing behind, wherever it failed."""

import gc
import itertools
import random
import weakref
from unittest import mock

import numpy
import psutil
import pytest
import torch
from torch import nn

import autobatch
from autobatch.guard.analyses import Analyses
from autobatch.memory.backends import memory_of
from autobatch.step.update import Update
from autobatch.testing import inject_oom, memory_limit
from tests.checks import (
    assert_identical,
    assert_within_rounding,
    gradients,
    logged,
    oom,
    seed_everything,
    state_of,
    weights,
)
from tests.guard.twins import Twins, batch_of, classify, mlp
from tests.rigs import card, referee
from tests.workloads import ON_GPU, SMALL, MiB

FRAGMENTED = (
    "CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 16.00 GiB of which 12.00 MiB is "
    "free. Of the allocated memory 12.00 GiB is allocated by PyTorch, and 3.00 GiB is reserved by PyTorch but "
    "unallocated."
)


def noisy(model, batch):
    return classify(model, (batch[0] + random.random() + numpy.random.rand(), batch[1]))


def test_a_transient_failure_is_retried_whole_and_is_bit_identical():
    twins, errors = Twins(mlp(nn.BatchNorm1d(16), nn.Dropout()), noisy), [torch.OutOfMemoryError(FRAGMENTED)]

    def fail_once(_):
        if errors:
            raise errors.pop()

    seed_everything(1)
    twins.plain_step(batch_of(8))
    expected = state_of(twins.plain)
    seed_everything(1)
    twins.model[0].weight.register_hook(fail_once)
    twins.step(batch_of(8))
    assert (errors, twins.sizes) == ([], [8, 8])
    assert_identical(state_of(twins.model), expected)


def test_a_split_after_a_failure_equals_a_split_with_none():
    states, learnt = [], None
    for expected_sizes in ([8, 8, 4, 4], [4, 4]):
        torch.manual_seed(0)
        twins = Twins(mlp(nn.BatchNorm1d(16), nn.Dropout()), noisy, limit=4)
        if learnt:
            twins.step.load_state_dict(learnt)
        seed_everything(1)
        twins.step(batch_of(8))
        assert twins.sizes == expected_sizes
        learnt = twins.step.state_dict()
        states.append(state_of(twins.model))
    assert_identical(*states)


def test_no_tensor_of_the_failed_attempt_lives_on():
    model, activations, alive = mlp(), [], []

    @autobatch.train_step(model)
    def step(batch):
        alive.extend(reference() is not None for reference in activations[:1])
        hidden = model[0](batch[0])
        activations.append(weakref.ref(hidden.untyped_storage()))
        return model[1:](hidden).square().mean()

    with inject_oom(model[1], phase="backward"):
        step(batch_of(8))
    assert alive == [False, False]


@pytest.mark.parametrize("error", [KeyError("the user's own"), KeyboardInterrupt()])
def test_another_error_passes_through_and_is_undone_too(error):
    twins = Twins(mlp(nn.BatchNorm1d(16), nn.Dropout()), optimizer=None)
    twins.step(batch_of(4))
    before = state_of(twins.model)
    with twins.model[0].weight.register_hook(mock.Mock(side_effect=error)), pytest.raises(type(error)) as raised:
        twins.step(batch_of(8))
    assert raised.value is error
    assert_identical(state_of(twins.model), before)


@pytest.mark.referee
@pytest.mark.parametrize("foreach", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("steps_before", "limit", "has_scaler"), [(0, None, False), (1, None, True), (1, 4, False)])
def test_every_allocation_of_a_step_may_fail(foreach, steps_before, limit, has_scaler):
    outcomes, real_step = [], Update.step
    for nth in itertools.count(1):
        torch.manual_seed(0)
        model = mlp(nn.BatchNorm1d(16).eval())
        scaler = torch.amp.GradScaler("cpu", 4.0) if has_scaler else None
        twins = Twins(
            model,
            optimizer=lambda ps: torch.optim.AdamW(ps, foreach=foreach),
            limit=limit,
            clip_grad_norm=0.1,
            scaler=scaler,
        )
        updating, batch = [], batch_of(8, seed=1)
        for _ in range(steps_before):
            twins.step(batch_of(8))
            twins.plain_step(batch_of(8))
        classify(twins.plain, batch_of(3)).backward()
        (classify(model, batch_of(3)) * (4 if has_scaler else 1)).backward()
        twins.plain_step(batch)
        refused = referee.refused()
        referee.refuse_allocation(nth)
        try:
            with mock.patch.object(
                Update, "step", lambda update, noted=updating: (noted.append(referee.refused()), real_step(update))
            ):
                twins.step(batch)
        except autobatch.UpdateInterruptedError:
            assert updating == [refused]  # nothing had failed before the update began
            outcomes.append("interrupted")
            continue
        finally:
            referee.refuse_allocation(0)
        if referee.refused() == refused:
            break
        assert_within_rounding(weights(model), weights(twins.plain))
        outcomes.append("recovered")
    assert outcomes.count("recovered") > 30
    assert outcomes == sorted(outcomes, reverse=True)


@pytest.mark.referee
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_real_shortage_shows_before_the_update_begins(foreach, steps_before):
    outcomes = set()
    for room in range(1, 22):
        model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False))  # 1 MiB each
        step = autobatch.train_step(model, torch.optim.AdamW(model.parameters(), foreach=foreach))(
            lambda x, model=model: model(x).square().mean()
        )
        batch = torch.randn(4, 512)
        for _ in range(steps_before):
            step(batch)
        before = weights(model)
        gc.collect()
        try:
            with referee.capacity(referee.live() + room * MiB // 2 + MiB // 4):
                step(batch)
            outcomes.add("updated")
        except autobatch.NothingFitsError:
            outcomes.add("refused")
            assert_identical(weights(model), before)
    assert outcomes == {"updated", "refused"}


class SkipsTheFirst(torch.amp.GradScaler):
    """As one does whose first gradients overflow. The stand-in for a GPU computes none that could."""

    updates = 0

    def step(self, optimizer):
        return optimizer.step() if self.updates else None

    def update(self):
        self.updates += 1


@pytest.mark.cuda
def test_a_shortage_shows_before_the_update_that_follows_a_skipped_one():
    model, batch = nn.Linear(4096, 1024, bias=False, device="cuda"), torch.ones(4, 4096, device="cuda")  # 16 MiB
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    step = autobatch.train_step(model, optimizer, scaler=SkipsTheFirst("cuda"))(lambda x: model(x).square().mean())
    step(batch)
    capped = memory_of(batch.device).capped(torch.cuda.memory_allocated() + 50 * MiB)
    with capped, pytest.raises(autobatch.NothingFitsError):
        step(batch)
    assert not optimizer.state


def test_an_interrupted_update_says_so_and_leaves_the_step_usable():
    scaler = torch.amp.GradScaler("cpu")
    twins = Twins(scaler=scaler, clip_grad_norm=1.0)
    with twins.optimizer.register_step_post_hook(mock.Mock(side_effect=oom())):  # noqa: SIM117
        with pytest.raises(autobatch.UpdateInterruptedError, match="half applied"):
            twins.step(batch_of(8))
    assert twins.sizes == [8]
    assert gradients(twins.model) == [None] * 4
    assert twins.step(batch_of(8)).isfinite()


@pytest.mark.referee
def test_earlier_gradients_move_off_the_device_when_their_copy_is_what_does_not_fit():
    model, batch = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))), torch.randn(2, 256)
    step = autobatch.train_step(model)(lambda batch: model(batch).square().mean())
    step(batch)
    expected = [2 * gradient for gradient in gradients(model)]
    gc.collect()
    with referee.capacity(referee.live() + 2 * MiB + 100_000), logged() as log:
        step(batch)
    assert any("off the device" in line for line in log)
    assert_within_rounding(gradients(model), expected)


def test_the_batch_and_the_result_are_not_kept_for_the_collector():
    twins, batch = Twins(limit=4), batch_of(8)
    twins.step(batch_of(8))
    gc.disable()
    try:
        references = weakref.ref(batch[0]), weakref.ref(twins.step(batch))
        del batch
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.referee
@pytest.mark.fresh_workers  # resident memory also depends on the heap that earlier tests have left
def test_memory_stays_flat_over_ten_thousand_steps_with_a_thousand_failures():
    model = nn.Linear(5, 3)
    step = autobatch.train_step(model, torch.optim.SGD(model.parameters(), 0.01))(lambda batch: classify(model, batch))
    batch, levels, in_analyses, make = batch_of(4), [], [], Analyses.make

    def counting_refusals(*args):
        """A repeated analysis deals with one itself, and no attempt is lost."""
        before, analysis = referee.refused(), make(*args)
        in_analyses.append(referee.refused() - before)
        return analysis

    with logged(level=100), mock.patch.object(Analyses, "make", counting_refusals):
        for index in range(10_000):
            referee.refuse_allocation(3 if index % 10 == 5 else 0)
            step(batch)
            if index in (999, 9999):
                gc.collect()
                levels.append((referee.live(), len(gc.get_objects()), psutil.Process().memory_info().rss))
    assert step.stats.recoveries + sum(in_analyses) == 1000
    assert len(in_analyses) <= 13
    assert levels[1][0] == levels[0][0]
    assert levels[1][1] - levels[0][1] < 100
    assert levels[1][2] - levels[0][2] < 4 * MiB


def test_nothing_fits_or_the_batch_is_skipped():
    twins = Twins(limit=3, min_micro_batch_size=4)
    before = state_of(twins.model)
    with pytest.raises(
        autobatch.NothingFitsError, match=r"micro-batch of 4 of this batch's 8 rows.*CUDA out of"
    ) as raised:
        twins.step(batch_of(8))
    assert [trial.batch_size for trial in raised.value.report.trials] == [8, 4, 4, 4]  # once with checkpointing
    assert_identical(state_of(twins.model), before)

    twins = Twins(limit=0, on_unfit="skip")
    with logged() as log:
        assert twins.step(batch_of(8)) is None
    assert "Skipping this batch" in log[-1]
    assert_identical(weights(twins.model), weights(twins.plain))
    twins.limit = None
    twins.step(batch_of(8))
    assert (twins.step.stats.skipped, twins.step.stats.steps, twins.step.micro_batch_size) == (1, 1, 8)


def test_a_doubtful_error_is_retried_smaller_but_raised_if_that_does_not_help():
    def doubtful(model, batch):
        if len(batch[0]) > limit:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.")
        return classify(model, batch)

    twins, limit = Twins(loss=doubtful), 4
    twins.step(batch_of(8))
    assert twins.step.micro_batch_size == 4
    limit = 0
    with pytest.raises(RuntimeError, match=r"^cuDNN error"):
        twins.step(batch_of(8))


def test_a_lost_device_is_never_retried():
    twins = Twins(loss=mock.Mock(side_effect=RuntimeError("CUDA error: an illegal memory access was encountered")))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        twins.step(batch_of(8))
    assert twins.sizes == [8]


def test_an_input_changed_in_place_is_not_silently_changed_twice():
    twins = Twins(loss=lambda model, batch: classify(model, (batch[0].div_(255), batch[1])))
    with logged() as log:
        twins.step(batch_of(8))
    assert "changes batch[0] in place" in log[0]
    twins.limit = 4
    with pytest.raises(autobatch.AutobatchError, match=r"after changing batch\[0\] in place"):
        twins.step(batch_of(8))


def test_the_testing_limit_is_survived():
    twins = Twins(nn.Sequential(nn.Linear(5, 4096), nn.Tanh(), nn.Linear(4096, 3)))
    batch = batch_of(512)
    twins.plain_step(batch)
    with memory_limit("6MiB") as fault:
        twins.step(batch)
    assert fault.fired
    assert 32 <= twins.step.micro_batch_size <= 128
    assert_within_rounding(weights(twins.model), weights(twins.plain))


@pytest.mark.referee
@pytest.mark.parametrize("name", ["transformer", "heavy-mlp", "gru"])
def test_memory_limit_on_a_cpu_sizes_the_micro_batches_before_anything_fails(name):
    work, room = SMALL[name][0](), SMALL[name][1]
    batch, calls = work.dataset[:3000], []
    gc.unfreeze()  # or the referee would count tensors from earlier tests that the guard cannot find
    gc.collect()
    limit = referee.live() + room
    step = autobatch.train_step(work.model, torch.optim.AdamW(work.model.parameters()), memory_limit=limit)(
        lambda batch: (calls.append(len(batch[0])), work.loss(batch))[1]
    )
    assert 0.5 * room < referee.peak_of(lambda: step(batch)) - (limit - room) <= room
    calls.clear()
    assert referee.peak_of(lambda: step(batch)) <= limit
    assert sum(calls) == 3000  # measured only once
    assert step.stats.recoveries == 0


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.whole_card
@pytest.mark.parametrize("shortage", ["neighbour", "memory_limit"])
def test_a_real_shortage_on_the_gpu(shortage):
    work = ON_GPU["gpt2"][0]()
    batch = next(iter(work.loader(48)))
    work.train(1)
    options = {"memory_limit": "4GiB"} if shortage == "memory_limit" else {}
    step = autobatch.train_step(work.model, torch.optim.AdamW(work.model.parameters()), clip_grad_norm=1.0, **options)(
        work.loss
    )
    with card.leaving((20 if options else 4) * card.GiB):
        torch.cuda.reset_peak_memory_stats()
        held = []
        for _ in range(4):
            step(batch)
            held.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
    assert step.stats.recoveries
    assert 3 <= step.micro_batch_size <= 12
    assert torch.cuda.max_memory_reserved() <= 4 * card.GiB
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert len(set(held)) == 1


@pytest.mark.cuda
def test_a_failure_on_autograds_own_thread_frees_all_and_a_healthy_step_never_syncs():
    model = mlp(nn.BatchNorm1d(16), nn.Dropout()).cuda()
    step = autobatch.train_step(model, torch.optim.AdamW(model.parameters()), clip_grad_norm=1.0)(
        lambda b: classify(model, b)
    )
    batch = tuple(tensor.cuda() for tensor in batch_of(64))
    step(batch)
    held, peak = card.tensor_bytes(), torch.cuda.max_memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with (
            mock.patch("torch.cuda.synchronize", side_effect=AssertionError),
            mock.patch("gc.collect", side_effect=AssertionError),
        ):
            step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() >= peak
    with inject_oom(model[0], phase="backward") as fault:
        step(batch)
    assert fault.fired
    assert card.tensor_bytes() == held


@pytest.mark.cuda
@pytest.mark.whole_card
@pytest.mark.skipif(not card.is_real(), reason="the dry GPU computes no values; the CPU tests cover this")
def test_a_real_gpu_gives_the_whole_batchs_update():
    twins = Twins(nn.Sequential(nn.Linear(5, 8192), nn.Tanh(), nn.Linear(8192, 3)).cuda(), clip_grad_norm=0.5)
    batch = tuple(tensor.cuda() for tensor in batch_of(30_000))
    for _ in range(3):
        twins.plain_step(batch)
    with card.leaving(card.GiB):
        for _ in range(3):
            twins.step(batch)
    assert twins.step.stats.recoveries
    assert_within_rounding(weights(twins.model), weights(twins.plain))
