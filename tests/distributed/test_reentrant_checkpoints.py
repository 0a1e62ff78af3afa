"""Each reentrant checkpoint runs a backward pass of its own, after which a wrapper takes the gradients as final."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autobatch
from tests.checks import assert_within_rounding, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import CONFIGURATIONS, Net, Unit, batch_for, slow_but_for_plain, train_plainly

NAMES = ["ddp", "ddp-static", "ddp-bucket-view", "fsdp1", "fsdp1-orig", "fsdp1-grad-op", "fsdp1-no-shard", "fsdp2"]


class Checkpointed(Unit):
    def __init__(self):
        super().__init__(10)
        self.up = nn.Sequential(self.up, nn.Tanh())

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


def built(name):
    torch.manual_seed(0)
    net = Net()
    net.units = nn.ModuleList(Checkpointed() for _ in range(2))
    layer = net.units[1].up[0]
    model = CONFIGURATIONS[name][0](net, torch.device("cpu"))
    return model, layer, torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", slow_but_for_plain(NAMES))
def test_only_the_modules_inside_one_are_chunked(name):
    model, layer, optimizer = built(name)
    step = autobatch.train_step(model, optimizer, exact=True)(lambda batch: model(batch).std())
    with on_rank(0, layer, above=4) as fault:
        for index in range(3):
            step(batch_for(index, 12))
    assert everyones((bool(fault.fired), step.strategy)) == [(True, "chunk"), (False, "chunk")]
    plain, _, optimizer = built(name)
    expected = train_plainly(plain, optimizer, lambda batch: plain(batch).std(), rows=12)
    assert_within_rounding(weights(model), expected)
