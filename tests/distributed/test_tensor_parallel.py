"""Tensor parallelism, alone on two ranks and with FSDP2 on four."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn import functional as F
from torch.utils.data import DataLoader

import autobatch
from tests.checks import assert_identical, assert_within_rounding, gradients, logged, weights
from tests.distributed import sweep
from tests.distributed.test_guard import everyones, on_rank
from tests.distributed.wrapping import TENSOR_PARALLEL, batch_for, build, tensor_mesh


def check_search():
    model, net, optimizer = build(TENSOR_PARALLEL)
    before, loader = weights(model), DataLoader(batch_for(0, 14, shared_by=2))
    with on_rank(1, net.units[1], phase="backward", above=11):
        assert everyones(autobatch.find_batch_size(model, loader, optimizer=optimizer)) == [11] * dist.get_world_size()
    assert_identical(weights(model), before)


@pytest.mark.ranks(2)
def test_alone():
    assert sweep.sweep(TENSOR_PARALLEL, sweep.sample(6, seed=2))
    check_search()


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_with_fsdp2_on_four_ranks():
    assert sweep.sweep(TENSOR_PARALLEL, sweep.sample(8, seed=4))
    check_search()


def language_model():
    """With the sequence split between the blocks, and the vocabulary gathered at the end."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(12, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Linear(8, 12)
    )
    plan = {
        "0": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": tp.SequenceParallel(use_local_output=True),
        "2": tp.ColwiseParallel(input_layouts=Shard(1)),
        "4": tp.RowwiseParallel(output_layouts=Shard(1)),
        "5": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return tp.parallelize_module(model, tensor_mesh("cpu")["tensor"], plan)


@pytest.mark.ranks(2)
def test_ranks_that_share_a_batch_split_it_alike():
    tokens, results = torch.randint(12, (7, 4)), []
    labels = tokens.masked_fill(tokens < 4, -100)
    for is_guarded in (False, True):
        model = language_model()

        def loss(batch, model=model):
            return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

        if is_guarded:
            step = autobatch.train_step(model, micro_batch_size=5 if dist.get_rank() else 6)(loss)
            with on_rank(1, model[3], above=3) as fault, logged() as log:
                step((tokens, labels))
            assert any(everyones(fault.fired))
            assert everyones((step.strategy, step.micro_batch_size)) == [("accumulate", step.micro_batch_size)] * 2, log
        else:
            loss((tokens, labels)).backward()
        results.append(gradients(model))
    assert_within_rounding(*results)
