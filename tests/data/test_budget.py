import gc
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, WeightedRandomSampler

import autobatch
from autobatch.data.buckets import BudgetSampler
from tests.checks import assert_identical, reset_accelerate, state_of
from tests.distributed.test_guard import everyones
from tests.distributed.wrapping import TENSOR_PARALLEL, build
from tests.rigs import card, referee
from tests.texts import padded, paragraphs, token_model, tokenizer, tokens
from tests.workloads import MiB, language_model


@given(
    lengths=st.lists(st.integers(1, 64), min_size=8, max_size=300),
    world_size=st.integers(1, 4),
    exponent=st.sampled_from([1, 2]),
)
def test_every_sample_once_equally_many_batches_and_none_over_budget(lengths, world_size, exponent):
    budget = 2 * 64**exponent
    rows = {length: budget // length**exponent for length in (1, 4, 16, 64)}
    samplers = [
        BudgetSampler(dict(enumerate(lengths)), rows, rank=rank, world_size=world_size) for rank in range(world_size)
    ]
    for _ in range(2):
        epochs = [list(sampler) for sampler in samplers]
        batches = [batch for epoch in epochs for batch in epoch]
        assert {len(epoch) for epoch in epochs} == {len(samplers[0])}
        assert sorted(key for batch in batches for key in batch) == list(range(len(lengths)))
        assert all(len(batch) * max(lengths[key] for key in batch) ** exponent <= budget for batch in batches)


def test_it_shuffles_by_epoch():
    def sampler(**options):
        return BudgetSampler({key: 10 + key % 20 for key in range(200)}, {10: 24, 29: 8}, **options)

    counting, told, fixed = sampler(), sampler(), sampler(shuffle=False)
    first, second = list(counting), list(counting)
    told.set_epoch(1)
    assert list(told) == list(told) == second
    assert set(map(frozenset, first)) != set(map(frozenset, second))
    assert list(sampler(seed=1)) != first
    assert list(fixed) == list(fixed)


def real_text_epoch(device, limit, **config):
    from transformers import DataCollatorForLanguageModeling

    rows = [tokenizer()(text, truncation=True, max_length=400) for text in paragraphs()[:400]]
    collate = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    work = language_model("gpt2", 1, device, n_layer=1, **config)
    optimizer = torch.optim.AdamW(work.model.parameters())
    loader = DataLoader(rows, collate_fn=collate)
    sampler = autobatch.budget_sampler(work.model, loader, optimizer=optimizer, memory_limit=limit)
    assert 2 * len(sampler) < len(rows) / min(sampler.rows_by_length.values())

    def epoch():
        for batch in DataLoader(rows, batch_sampler=sampler, collate_fn=collate):
            work.loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


@pytest.mark.slow
@pytest.mark.referee
def test_an_epoch_of_real_text_fills_the_limit_and_stays_within_it():
    gc.collect()
    limit = referee.live() + 32 * MiB
    epoch = real_text_epoch("cpu", limit, n_embd=16, n_head=2, vocab_size=500)
    assert 0.8 * limit < referee.peak_of(epoch) <= limit


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.whole_card
def test_an_epoch_of_changing_shapes_lasts_on_the_gpu():
    with card.leaving(4 * card.GiB):
        epoch = real_text_epoch("cuda", None)
        torch.cuda.reset_peak_memory_stats()
        epoch()
    assert torch.cuda.max_memory_allocated() > 2.5 * card.GiB


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_ranks_with_different_memory_share_the_batches():
    rows = [tokens(1 + index % 50) for index in range(301)]
    model = torch.nn.parallel.DistributedDataParallel(token_model())
    limit = referee.live() + (1 + dist.get_rank()) * MiB
    sampler = autobatch.budget_sampler(
        model, DataLoader(rows, collate_fn=padded), lengths=[*map(len, rows)], memory_limit=limit
    )
    epochs = everyones(list(sampler))
    assert len(epochs[0]) == len(epochs[1]) > 2
    assert sorted(key for epoch in epochs for batch in epoch for key in batch) == list(range(301))


def numbered_rows(count=60):
    return [torch.full((4 + index % 9, 10), float(index)) for index in range(count)]


def collated(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def sampler_for(model, rows=None, sampler=None, **options):
    loader = DataLoader(rows or numbered_rows(), sampler=sampler, collate_fn=collated)
    return autobatch.budget_sampler(
        model, loader, **{"step": lambda batch: model(batch).square().mean(), "max_batch_size": 7, **options}
    )


def assert_shared_out(epochs):
    assert len(set(map(len, epochs))) == 1
    assert sorted(key for epoch in epochs for batch in epoch for key in batch) == list(range(60))


@pytest.mark.ranks(2)
def test_tensor_parallel_ranks_get_the_same_batches():
    first, second = everyones(list(sampler_for(build(TENSOR_PARALLEL)[0])))
    assert first == second
    assert_shared_out([first])


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_pairs_of_tensor_parallel_ranks_share_the_batches_out():
    epochs = everyones(list(sampler_for(build(TENSOR_PARALLEL)[0])))
    assert epochs[0::2] == epochs[1::2]
    assert_shared_out(epochs[0::2])


@pytest.mark.ranks(2)
def test_ranks_that_search_alone_take_the_smallest_answers():
    sampler = sampler_for(torch.nn.Linear(10, 1), local=True, max_batch_size=7 + 4 * dist.get_rank())
    assert set(sampler.rows_by_length.values()) == {7}
    assert_shared_out(everyones(list(sampler)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("difference", ["samples", "lengths", "seed"])
def test_ranks_that_would_make_different_batches_are_refused_on_all(difference):
    rank = dist.get_rank()
    options = {
        "samples": {"sampler": range(rank, 60, 2)},
        "lengths": {"rows": numbered_rows(120)[rank::2]},
        "seed": {"seed": rank},
    }
    with pytest.raises(autobatch.InvalidArgumentError, match=f"differ(ent| in) {difference}"):
        sampler_for(torch.nn.Linear(10, 1), **options[difference])


@pytest.mark.ranks(2)
def test_a_loader_that_accelerate_prepares_is_not_shared_out_twice():
    accelerate = pytest.importorskip("accelerate")
    sampler = sampler_for(torch.nn.Linear(10, 1))
    sampler.set_epoch(0)
    with mock.patch.dict(os.environ):
        reset_accelerate()
        loader = accelerate.Accelerator(cpu=True).prepare(
            DataLoader(numbered_rows(), batch_sampler=sampler, collate_fn=collated)
        )
        epoch = [batch[:, 0, 0].int().tolist() for batch in loader]
    assert (epoch, len(loader)) == (list(sampler), len(sampler))
    assert_shared_out(everyones(epoch))


def test_sizes_between_the_measured_lengths_are_multiples_too():
    sampler = BudgetSampler({key: 10 + key % 20 for key in range(400)}, {10: 32, 29: 8}, multiple_of=8, shuffle=False)
    assert set(map(len, list(sampler)[:-1])) == {8, 16, 24}


@pytest.mark.parametrize(
    ("sampler", "is_warned"), [(WeightedRandomSampler(range(1, 61), 60), True), ([1, 2, 2], True), ([1, 2, 3], False)]
)
def test_losing_the_proportions_of_the_loaders_sampler_is_warned_of(sampler, is_warned, caplog):
    sampler_for(torch.nn.Linear(10, 1), sampler=sampler)
    assert ("more often than others" in caplog.text) == is_warned


def test_it_leaves_no_trace_and_refuses_what_it_cannot_batch():
    model, rows = token_model(), [tokens(1 + index % 9) for index in range(30)]
    before = state_of(model)
    sampler = autobatch.budget_sampler(model, DataLoader(rows, shuffle=True, collate_fn=padded), max_batch_size=7)
    assert max(map(len, sampler)) == 7
    assert_identical(state_of(model), before)
    for loader, options in ((rows, {}), (DataLoader(rows), {"lengths": [1]}), (DataLoader(rows, batch_size=None), {})):
        with pytest.raises(autobatch.InvalidArgumentError):
            autobatch.budget_sampler(model, loader, **options)
