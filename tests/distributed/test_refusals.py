"""Wrappers that a trial or a retry could not be undone under."""

from unittest import mock

import pytest
import torch
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import autobatch
from tests.distributed.wrapping import Holder, Net, batch_for


def fused():
    model = DistributedDataParallel(Net())
    model._register_fused_optim(torch.optim.SGD, 0.1)
    return model


def overlapped_zero():
    model = DistributedDataParallel(Net())
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.1)
    with mock.patch.object(torch.distributed, "get_backend", return_value="nccl"):  # torch refuses it on gloo
        model.register_comm_hook(None, hook_with_zero_step(allreduce_hook, model, zero))
    return model


def replicated():
    return Holder(replicate(Net()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("make", "reason"),
    [(fused, "optimizer in backward"), (overlapped_zero, "optimizer in backward"), (replicated, "replicate")],
)
def test_they_are_refused_by_name(make, reason):
    model = make()
    with pytest.raises(autobatch.UnsupportedError, match=reason):
        autobatch.train_step(model)
    with pytest.raises(autobatch.UnsupportedError, match=reason):
        autobatch.find_batch_size(model, [batch_for(0)])
