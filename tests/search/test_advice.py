"""Each micro_batch of advice appears with its cause, and not without."""

import gc
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader

import autobatch
from tests.distributed.wrapping import Net, Unit, batch_for, build, mesh
from tests.rigs import card, referee
from tests.workloads import ON_GPU, MiB, attack_on, language_model


def kinds(report):
    return [advice.kind for advice in report.advice]


@pytest.mark.cuda
@pytest.mark.whole_card
@pytest.mark.spoils_workers
def test_mistral_7b_as_one_fsdp_unit_fails_while_wrapping():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    with card.leaving(39 * card.GiB):
        model = language_model("mistral", 8, "meta").model.to_empty(device="cuda")
        with pytest.raises(torch.OutOfMemoryError) as raised:
            FullyShardedDataParallel(model, sync_module_states=False)
        for error in (raised.value, str(raised.value)):
            report = autobatch.explain(model, error)
            assert "one_fsdp_unit" in kinds(report)
            assert "26.98 GiB" in report.advice[0].text
            assert "ModuleWrapPolicy([MistralDecoderLayer])" in str(report)
            assert report.missing_bytes == pytest.approx(15 * card.GiB, rel=0.02)
        with pytest.raises(torch.OutOfMemoryError) as raised:
            torch.empty(20 * card.GiB, dtype=torch.uint8, device="cuda")
        assert "one_fsdp_unit" not in kinds(autobatch.explain(model, raised.value))
        FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([type(model.model.layers[0])]))
        assert torch.cuda.memory_allocated() < 4 * card.GiB


@pytest.mark.ranks(2)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("has_units", [False, True])
def test_one_fsdp_unit_in_a_search(version, has_units):
    model = Net(256)
    if version == 1:
        policy = ModuleWrapPolicy([Unit]) if has_units else None
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy)
    for module in [*(model.units if has_units else ()), model] if version == 2 else ():
        fully_shard(module, mesh=mesh("cpu", False))
    loader = DataLoader(batch_for(0, 1000, 256))
    report = autobatch.tune(model, loader, memory_limit=referee.live() + 11 * MiB)
    assert report.limited_by != "data"
    assert kinds(report) == ["one_fsdp_unit"] * (not has_units)
    assert report.breakdown.gathered_bytes
    assert has_units or "Unit" in report.advice[0].code


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "expected"), [("fsdp1", True), ("fsdp2", True), ("ddp", False)])
def test_activations_that_fsdp_does_not_shard(name, expected):
    model, _, optimizer = build(name, width=64)
    loader = DataLoader(batch_for(0, 1, 64).expand(10_000, -1))
    report = autobatch.tune(
        model, loader, optimizer=optimizer, memory_limit=referee.live() + 8 * MiB, try_remedies=True
    )
    assert kinds(report) == ["unsharded_activations"] * expected
    assert report.remedies["checkpoint_activations"] > report.batch_size


@pytest.mark.referee
def test_an_attack_on_a_model_that_is_not_frozen():
    model = nn.Sequential(nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1024))
    loader, weights = DataLoader(torch.randn(4000, 64)), sum(parameter.nbytes for parameter in model.parameters())
    gc.collect()
    limit = referee.live() + 16 * MiB
    assert kinds(autobatch.tune(model, loader, memory_limit=limit + 16 * MiB)) == []
    thawed = autobatch.tune(model, loader, step=attack_on(model), memory_limit=limit)
    assert kinds(thawed) == ["idle_gradients"]
    assert f"{weights / MiB:.2f} MiB" in thawed.advice[0].text
    frozen = autobatch.tune(model.requires_grad_(False), loader, step=attack_on(model), memory_limit=limit)
    assert kinds(frozen) == []
    assert frozen.batch_size > thawed.batch_size


@pytest.mark.cuda
@pytest.mark.whole_card
def test_another_process_holds_most_of_the_card():
    work = ON_GPU["heavy-mlp"][0]()
    assert "other_process" not in kinds(autobatch.tune(work.model, work.loader(), memory_limit="2GiB"))
    with card.leaving(2 * card.GiB):
        assert "other_process" in kinds(autobatch.tune(work.model, work.loader()))
        with pytest.raises(torch.OutOfMemoryError) as raised:
            work.train(20_000)
    assert "other_process" in kinds(autobatch.explain(work.model, raised.value))


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_two_ranks_on_one_gpu():
    model, _, _ = build("ddp", "cuda")
    is_shared = torch.cuda.device_count() == 1
    assert kinds(autobatch.tune(model, [batch_for(0)])) == ["shared_device"] * is_shared
    with mock.patch.dict(os.environ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        assert (
            kinds(autobatch.explain(model, "CUDA out of memory. Tried to allocate 2.00 GiB."))
            == ["shared_device"] * is_shared
        )


@pytest.mark.cuda
@pytest.mark.spoils_workers
def test_fragmentation():
    model = nn.Linear(1, 1).cuda()

    def step(batch):
        def block(mib):
            return torch.empty(len(batch) * mib * MiB, dtype=torch.uint8, device="cuda")

        block(8)
        pin = block(1)  # in the freed block, which is then too small for the next and cannot be given back
        block(8)
        del pin
        return model(batch.cuda()).sum()

    def search():
        card.fresh()
        return autobatch.tune(model, DataLoader(torch.ones(999, 1)), step=step, memory_limit="2GiB")

    fragmented = search()
    assert kinds(fragmented) == ["fragmentation"]
    assert "expandable_segments" in str(fragmented)
    assert "empty_cache()" in str(fragmented)
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    expandable = search()
    assert kinds(expandable) == []
    assert expandable.batch_size > 1.5 * fragmented.batch_size


def test_explain_refuses_another_kind_of_error():
    with pytest.raises(autobatch.InvalidArgumentError, match="not an out-of-memory error"):
        autobatch.explain(nn.Linear(1, 1), KeyError("x"))


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.whole_card
@pytest.mark.spoils_workers
def test_an_attack_on_a_large_transformer_lands_near_the_size_measured_on_an_a100():
    with torch.device("cuda"):
        model = nn.Transformer(d_model=4096, batch_first=True)
    loader = DataLoader(torch.zeros(1, 10, 4096).expand(4096, -1, -1))
    report = autobatch.tune(model, loader, step=attack_on(model), memory_limit="25.56GiB", headroom=0)
    assert report.batch_size == pytest.approx(512, rel=0.1)
    assert kinds(report)[0] == "idle_gradients"
