"""`reshard_and_cleanup`, when all ranks fail together."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, gradients, weights
from tests.distributed.wrapping import (
    CONFIGURATIONS,
    batch_for,
    build,
    gathered_bytes,
    no_sync,
    offload_on_cpu,
    slow_but_for_plain,
)
from tests.rigs import card, referee


def train(model, optimizer, steps, width=10, device="cpu"):
    for step in steps:
        model(batch_for(step, width=width).to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fails(work):
    try:
        work()
    except RuntimeError as error:
        if not autobatch.is_oom(error):
            raise
        return True
    return False


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_failure_in_backward_leaves_a_unit_gathered_until_cleanup(use_orig_params):
    def three_units():
        torch.manual_seed(0)
        model = FullyShardedDataParallel(
            nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(3))),
            auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
            device_id=torch.device("cpu"),
            use_orig_params=use_orig_params,
        )
        return model, torch.optim.AdamW(model.parameters())

    def run_out(*_):
        raise RuntimeError("CUDA out of memory.")

    undisturbed = three_units()
    train(*undisturbed, range(3), width=128)

    model, optimizer = three_units()
    flat = model.module[1]._flat_param
    with model.module[1].module.register_full_backward_hook(run_out):
        assert fails(lambda: train(model, optimizer, [0], width=128))
    assert flat.data_ptr() != flat._local_shard.data_ptr()
    assert flat._full_param_padded.untyped_storage().size() == 128 * 128 * 4

    autobatch.reshard_and_cleanup(model, optimizer)
    assert flat.data_ptr() == flat._local_shard.data_ptr()
    assert gathered_bytes(model) == 0
    train(model, optimizer, range(3), width=128)
    assert_identical(weights(model), weights(undisturbed[0]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", slow_but_for_plain(CONFIGURATIONS))
@offload_on_cpu()
def test_a_failure_in_any_unit_costs_nothing_but_its_step(name):
    model, _, optimizer = build(name)
    train(model, optimizer, range(3))
    expected = weights(model)
    places = list(itertools.product(range(4), ("forward", "backward"), (0, 1)))
    for index, phase, failing_step in [(3, "forward", 0)] if "compiled" in name else places:
        model, net, optimizer = build(name)
        train(model, optimizer, range(failing_step))
        place = net.head if index == 3 else net.units[index].down
        is_accumulating = failing_step and "static" not in name and "offload" not in name and index % 2
        if is_accumulating:
            with no_sync(model):
                model(batch_for(9)).sum().backward()
        with inject_oom(place, phase=phase):
            assert fails(lambda: train(model, optimizer, [failing_step]))  # noqa: B023
        for _ in range(2):
            autobatch.reshard_and_cleanup(model, optimizer)
            assert gathered_bytes(model) == 0
            assert all(gradient is None for gradient in gradients(model))
        train(model, optimizer, range(failing_step, 3))
        assert_identical(weights(model), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "ddp-static", "fsdp1", "fsdp1-orig-half", "fsdp2"])
def test_it_is_harmless_on_a_healthy_model(name):
    results = []
    for is_cleaned in (False, True):
        model, _, optimizer = build(name)
        for step in range(3):
            if is_cleaned:
                autobatch.reshard_and_cleanup(model)
            train(model, optimizer, [step])
        results.append(weights(model))
    assert_identical(*results)


@pytest.mark.ranks(2)
def test_a_real_failure_in_fsdp1s_lazy_set_up_is_recovered():
    model, _, optimizer = build("fsdp1-half")
    train(model, optimizer, range(2))
    expected = weights(model)
    for nth in range(1, 13):
        model, _, optimizer = build("fsdp1-half")
        batch = batch_for(0)
        referee.refuse_allocation(nth)
        assert fails(lambda: model(batch))  # noqa: B023
        autobatch.reshard_and_cleanup(model)
        train(model, optimizer, range(2))
        assert_identical(weights(model), expected)


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "fsdp1-half", "fsdp1-offload", "fsdp2", "fsdp2-offload"])
def test_the_gpus_memory_returns_to_its_level(name):
    def level():
        # NCCL holds a finished collective's tensors until its watchdog has seen that, and another collective begins.
        dist.group.WORLD._wait_for_pending_works()
        dist.all_reduce(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    model, net, optimizer = build(name, "cuda", width=512)
    train(model, optimizer, range(2), 512, "cuda")
    autobatch.reshard_and_cleanup(model)
    held = level()
    with inject_oom(net.units[1].down, phase="backward"):
        assert fails(lambda: train(model, optimizer, [2], 512, "cuda"))
    autobatch.reshard_and_cleanup(model, optimizer)
    after = level()
    assert after == held
    train(model, optimizer, [2], 512, "cuda")
    card.fresh()
    dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "private_name"), [("ddp", "_comm_hooks"), ("fsdp1", "_exec_order_data"), ("fsdp2", "_state_ctx")]
)
def test_a_torch_whose_private_names_have_moved_is_refused_before_anything_changes(name, private_name):
    model, _, _ = build(name)
    model(batch_for(0)).sum().backward()
    before = gradients(model)
    owner = model._get_fsdp_state() if name == "fsdp2" else model
    with mock.patch.dict(vars(owner)):
        del vars(owner)[private_name]
        with pytest.raises(autobatch.UnsupportedError, match=private_name):
            autobatch.reshard_and_cleanup(model)
    assert_identical(gradients(model), before)


def test_a_plain_model_loses_only_its_gradients():
    model, extra = nn.Linear(2, 2), nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([extra], 0.1)
    model(extra).sum().backward()
    before = weights(model)
    autobatch.reshard_and_cleanup(model, optimizer)
    assert (gradients(model), extra.grad) == ([None, None], None)
    assert_identical(weights(model), before)


def gradients_after_unfreezing(*, is_reset, is_sparse):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(6, 4, sparse=is_sparse), nn.Linear(4, 4), nn.Linear(4, 4))
    net[2].bias.requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    tokens = torch.arange(3) + dist.get_rank()
    net[1].requires_grad_(False)
    model(tokens).square().sum().backward()
    model.zero_grad()
    if is_reset:
        autobatch.reshard_and_cleanup(model)
    assert not net[1].weight.requires_grad
    net[1].requires_grad_(True)
    model(tokens).square().sum().backward()
    return [each.grad.to_dense() for each in net.parameters() if each.requires_grad]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_ddp_still_reduces_a_weight_that_was_frozen_during_a_reset(is_sparse):
    actual, expected = (gradients_after_unfreezing(is_reset=each, is_sparse=is_sparse) for each in (True, False))
    assert_identical(actual, expected)


@pytest.mark.ranks(2)
def test_ddp_is_reset_before_its_first_sparse_gradient():
    def gradient(is_reset):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 4)))
        if is_reset:
            autobatch.reshard_and_cleanup(model)
        model(torch.arange(3) + dist.get_rank()).square().sum().backward()
        return [each.grad.to_dense() for each in model.parameters()]

    assert_identical(gradient(True), gradient(False))
