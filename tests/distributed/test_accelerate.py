"""A model, optimizer and loader from Accelerate's `prepare`."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, reset_accelerate, weights
from tests.distributed.wrapping import Net

accelerate = pytest.importorskip("accelerate")


def trained(window, precision, *, is_guarded, steps_by_hand=False):
    reset_accelerate()
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=window, mixed_precision=precision)
    torch.manual_seed(0)
    net, loader = Net(), DataLoader(torch.randn(48, 10), 6)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), loader)
    assert isinstance(model, nn.parallel.DistributedDataParallel)

    def plain(batch):
        accelerator.backward(model(batch).square().mean())
        update()

    def update():
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    @autobatch.train_step(model, **{} if steps_by_hand else {"optimizer": optimizer, "clip_grad_norm": 0.5})
    def guarded(batch):
        return model(batch).square().mean()

    if is_guarded:
        assert autobatch.find_batch_size(model, loader, optimizer=optimizer) == 24
    with inject_oom(net.stem if is_guarded and dist.get_rank() else nn.Identity(), phase="backward", after=1):
        for batch in loader:
            with accelerator.accumulate(model):
                (guarded if is_guarded else plain)(batch)
                if is_guarded and steps_by_hand:
                    update()
    assert guarded.stats.recoveries == is_guarded
    return weights(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("window", "precision", "share"), [(1, "no", 1e-5), (2, "no", 1e-5), (2, "bf16", 1e-2)])
def test_a_search_and_a_late_failure_on_one_rank_change_nothing(window, precision, share):
    with mock.patch.dict(os.environ):
        assert_within_rounding(*(trained(window, precision, is_guarded=each) for each in (True, False)), share)


@pytest.mark.ranks(2)
def test_with_no_optimizer_the_loss_is_still_divided_by_the_accumulation_steps():
    with mock.patch.dict(os.environ):
        assert_within_rounding(*(trained(4, "no", is_guarded=each, steps_by_hand=True) for each in (True, False)))
