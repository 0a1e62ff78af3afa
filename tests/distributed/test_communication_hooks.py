"""A communication hook that is not linear must get the whole batch's gradient."""

import pytest
import torch.distributed as dist

import autobatch
from tests.checks import assert_within_rounding, weights
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import batch_for, build, train_plainly


def clip(gradient):
    return gradient.clamp_(-0.02, 0.02)


def for_ddp(state, bucket):
    return dist.all_reduce(clip(bucket.buffer()), async_op=True).get_future().then(lambda done: done.value()[0])


def for_fsdp1(state, gradient, shard=None):
    dist.all_reduce(clip(gradient))
    if shard is not None:
        shard.copy_(gradient.chunk(dist.get_world_size())[dist.get_rank()])


def hooked(name):
    model, net, optimizer = build(name)
    if name == "fsdp2":
        net.units[1].set_all_reduce_hook(clip)
    else:
        model.register_comm_hook(None, for_ddp if "ddp" in name else for_fsdp1)
    return model, net, optimizer


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("ddp", "accumulate"),
        ("fsdp1-no-shard", "accumulate"),
        ("ddp-static", "chunk"),
        ("fsdp1", "chunk"),
        ("fsdp2", "chunk"),
    ],
)
def test_a_hook_that_clips(name, strategy):
    (model, net, optimizer), (twin, _, twins_optimizer) = hooked(name), hooked(name)
    step = autobatch.train_step(model, optimizer, exact=True)(lambda batch: model(batch).square().mean())
    with on_rank(1, net.units[1].up, above=3) as fault:
        for index in range(3):
            step(batch_for(index))
    assert (any(everyones(fault.fired)), step.strategy) == (True, strategy)
    assert_within_rounding(weights(model), train_plainly(twin, twins_optimizer, lambda x: twin(x).square().mean()))
