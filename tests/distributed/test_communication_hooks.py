"""A communication hook that is not linear must get the whole batch's gradient."""

import pytest
import torch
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


class ClippingReduceScatter:
    def allocate(self, size, *, dtype, device):
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        return dist.reduce_scatter_tensor(output_tensor, clip(input_tensor), op, group, async_op)


def hooked(name):
    model, net, optimizer = build(name.removesuffix("-custom"))
    if name == "fsdp2":
        net.units[1].set_all_reduce_hook(clip)
    elif name == "fsdp2-custom":
        net.units[1].set_custom_reduce_scatter(ClippingReduceScatter())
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
        ("fsdp2-custom", "chunk"),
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


@pytest.mark.ranks(2)
def test_a_hook_that_is_added_after_the_analysis():
    (model, net, optimizer), (twin, twins_net, twins_optimizer) = build("fsdp2"), build("fsdp2")
    step, strategies = autobatch.train_step(model, optimizer, exact=True)(lambda x: model(x).square().mean()), []
    with on_rank(1, net.units[1].up, above=3) as fault:
        for index in range(2):
            step(batch_for(index))
            strategies.append(step.strategy)
            twin(batch_for(index)).square().mean().backward()
            twins_optimizer.step()
            twins_optimizer.zero_grad()
            for each in (net, twins_net):
                each.units[1].set_all_reduce_hook(clip)
    assert (any(everyones(fault.fired)), strategies) == (True, ["accumulate", "chunk"])
    assert_within_rounding(weights(model), weights(twin))
