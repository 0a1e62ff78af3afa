"""Programs that work in plain torch neither hang nor change when they are guarded."""

import tempfile
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import autobatch
from autobatch.distributed import coordinator
from autobatch.memory import host
from tests.checks import assert_identical, assert_within_rounding, logged, wait_until, weights
from tests.distributed.sweep import loss_of
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import Net, batch_for, build


def plain_step(optimizer, loss):
    def step(batch):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(make, *, steps=4, failing_rank=1, **fault):
    """`make()` gives the model to pass, all the modules, the one that fails, and the loss."""
    results = []
    for is_guarded in (False, True):
        torch.manual_seed(0)
        given, modules, failing, loss = make()
        optimizer = torch.optim.SGD(modules.parameters(), 0.05, 0.9)
        step = autobatch.train_step(given, optimizer)(loss) if is_guarded else plain_step(optimizer, loss)
        with on_rank(failing_rank if is_guarded else -1, failing, **fault) as injected:
            for index in range(steps):
                step(batch_for(index))
        results.append(weights(modules))
    assert any(everyones(injected.fired))
    assert_within_rounding(*results)


@pytest.mark.ranks(2)
def test_another_threads_collectives_are_left_alone():
    group, sums = dist.new_group(), []

    def reduce():
        dist.all_reduce(total := torch.ones(1), group=group)
        sums.append(float(total))

    def loss(batch):
        if dist.get_rank() == 1 and not thread.ident:  # only this rank's falls inside the attempt that fails
            thread.start()
        return loss_of(model)(batch)

    (model, net, _), thread = build("ddp"), threading.Thread(target=reduce)
    with on_rank(0, net.head) as fault:
        autobatch.train_step(model)(loss)(batch_for(0))
    reduce() if dist.get_rank() == 0 else thread.join()
    assert (sums, any(everyones(fault.fired))) == ([2.0], True)


@pytest.mark.ranks(2)
def test_asynchronous_checkpoints_are_whole():
    group, (model, net, optimizer) = dist.new_group(), build("ddp")
    with tempfile.TemporaryDirectory() as own:
        folder = everyones(own)[0]
        for index in range(4):
            step, state = autobatch.train_step(model, optimizer)(loss_of(model)), net.state_dict()
            expected = {name: value.clone() for name, value in state.items()}
            saving = dcp.async_save(state, checkpoint_id=f"{folder}/{index}", process_group=group)
            with on_rank(1, net.head, phase="backward"):
                while not all(everyones(saving.done() and step.stats.recoveries)):
                    step(batch_for(index))
            saving.result()
            dcp.load(loaded := Net().state_dict(), checkpoint_id=f"{folder}/{index}", no_dist=True)
            assert_identical(dict(loaded), expected)
        dist.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "ddp-unused", "ddp-bucket-view"])
def test_join_with_uneven_numbers_of_batches(name):
    results = []
    for is_guarded in (False, True):
        model, net, optimizer = build(name)
        step = autobatch.train_step(model, optimizer)(loss_of(model))
        step = step if is_guarded else plain_step(optimizer, loss_of(model))
        with on_rank(1 if is_guarded else -1, net.stem, phase="backward", above=3, after=1) as fault, model.join():
            for index in range(2 + 2 * dist.get_rank()):
                step(batch_for(index))
        results.append(weights(model))
    assert any(everyones(fault.fired))
    assert_within_rounding(*results)


@pytest.mark.ranks(2)
def test_a_custom_step_under_join_runs_as_it_is():
    model, _, optimizer = build("ddp")
    step = autobatch.custom_step(model, optimizer)(plain_step(optimizer, loss_of(model)))
    with logged() as log, model.join():
        for index in range(1 + dist.get_rank()):
            step(batch_for(index))
    assert ["Under join()" in each for each in log] == [True]
    assert_identical(*everyones(weights(model)))


@pytest.mark.ranks(2)
def test_inference_on_uneven_shards_and_on_one_rank():
    outputs = []
    for is_guarded in (False, True):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 2)))
        train = plain_step(torch.optim.SGD(model.parameters(), 0.1), loss_of(model))
        train(batch_for(0))  # the ranks' running statistics now differ, until the next forward pass
        model.eval()
        step = autobatch.infer_step(model)(model.__call__) if is_guarded else torch.no_grad()(model.__call__)
        with on_rank(1 if is_guarded else -1, model.module[1], above=3) as fault:
            outputs.append([step(batch_for(index)) for index in range(1 + dist.get_rank())])
        outputs[-1] += [step(batch_for(5))] if dist.get_rank() == 0 else []
        train(batch_for(1))
    assert any(everyones(fault.fired))
    assert_within_rounding(*outputs)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", [{"above": 3}, {"above": 3, "after": 1, "phase": "backward"}])
@pytest.mark.parametrize("given", ["the inner model", "the first of two"])
def test_the_wrappers_that_a_step_calls_are_found(given, fault):
    def make():
        first, second = DistributedDataParallel(nn.Linear(10, 10)), DistributedDataParallel(Net())
        passed = first.module if given == "the inner model" else first
        return passed, nn.ModuleList([first, second]), second.module.stem, lambda x: loss_of(second)(first(x))

    compare(make, **fault)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("after", [0, 1])
def test_gradients_that_are_reduced_by_hand(after):
    results = []
    for is_guarded in (False, True):
        torch.manual_seed(0)
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), 0.05)

        def update(batch, net=net, optimizer=optimizer):
            loss_of(net)(batch).backward()
            for parameter in net.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.zero_grad()

        step = autobatch.custom_step(net, optimizer)(update) if is_guarded else update
        with on_rank(1 if is_guarded else -1, net.head, above=3, after=after) as fault:
            for index in range(3):
                step(batch_for(index))
        results.append(weights(net))
    assert any(everyones(fault.fired))
    assert_within_rounding(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["PowerSGD", "local SGD", "a counter"])
def test_what_decides_on_a_collective_is_rolled_back(kind):
    alone, _ = dist.new_subgroups(1)

    def make():
        model, calls = DistributedDataParallel(net := Net()), [0]
        if kind == "PowerSGD":
            model.register_comm_hook(
                powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=5), powerSGD_hook.powerSGD_hook
            )
        elif kind == "local SGD":
            state = post_localSGD_hook.PostLocalSGDState(None, alone, 4)
            model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)

        def loss(batch):
            value, scale = loss_of(model)(batch), torch.ones(())
            if kind == "a counter":
                calls[0] += 1
                dist.all_reduce(scale) if calls[0] % 3 == 0 else None
            return value * scale

        return model, model, net.stem, loss

    compare(make, steps=7, phase="forward" if kind == "a counter" else "backward", after=1)


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_a_group_of_two_among_three_ranks():
    pair = dist.new_group([0, 2])

    def make():
        model, net, _ = build("ddp")

        def loss(batch):
            value = loss_of(model)(batch)
            if dist.get_rank() != 1:
                dist.all_reduce(value.detach().clone(), group=pair)
            return value

        return model, model, net.head, loss

    for after in range(3):
        compare(make, failing_rank=2, after=after)


@pytest.mark.ranks(2)
def test_an_uneven_all_to_all():
    def make():
        (model, net, _), count = build("ddp"), dist.get_rank() + 1

        def loss(batch):
            value = loss_of(model)(batch)
            dist.all_to_all_single(torch.empty(2 * count), torch.ones(3), [count] * 2, [1, 2])
            return value

        return model, model, net.head, loss

    compare(make, above=3, after=1)


@pytest.mark.ranks(2)
def test_a_search_of_a_step_that_needs_another_ranks_object():
    model, net, optimizer = build("ddp")
    before = weights(model)

    def step(batch):
        dist.broadcast_object_list(tasks := [{"scale": 2} if dist.get_rank() == 0 else None])
        return loss_of(model)(batch) * tasks[0]["scale"]

    with on_rank(1, net.head, above=21):
        size = autobatch.find_batch_size(
            model, DataLoader(batch_for(0, 64)), step=step, optimizer=optimizer, headroom=0
        )
    assert everyones(size) == [21, 21]
    assert_identical(weights(model), before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_a_local_search_on_one_rank(name):
    results = []
    for searches in (False, True):
        model, net, optimizer = build(name)
        for index in range(4):
            plain_step(optimizer, loss_of(model))(batch_for(index))
            if searches and index == 1 and dist.get_rank() == 0:
                with on_rank(0, net.head, phase="backward", above=9):
                    loader = DataLoader(batch_for(0, 20))
                    assert autobatch.find_batch_size(model, loader, optimizer=optimizer, local=True) == 9
        results.append(weights(model))
    assert_identical(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["first", "later"])
def test_a_rank_that_searches_without_the_others_is_told_why_it_waits(call):
    connected = coordinator.current_coordinator()
    if call == "first":
        connected.close()
    # A first call waits in the default store, which blocks other threads that use the same connection.
    store = dist.distributed_c10d._get_default_store().clone()
    with mock.patch.object(coordinator, "_PATIENCE_SECONDS", 0.01), logged() as log:
        if dist.get_rank() == 0:
            telling = threading.Thread(target=lambda: (wait_until(lambda: log), store.set(f"warned/{call}", "")))
            telling.start()
        else:
            store.wait([f"warned/{call}"], timedelta(seconds=50))
        autobatch.find_batch_size(nn.Linear(10, 1), DataLoader(batch_for(0)))
    assert dist.get_rank() or "local=True" in log[0]


@pytest.mark.ranks(2)
def test_ranks_on_one_host_share_its_memory():
    coordinator.current_coordinator()
    with mock.patch.object(host, "available_bytes", lambda: 1000):
        assert host.own_share_bytes() == 500
