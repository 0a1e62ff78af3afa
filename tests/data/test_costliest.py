"""The size must hold for the costliest batch that the loader could make."""

import functools
import gc
import itertools
import math
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import autobatch
from autobatch.data import costliest
from autobatch.data.sources import ScanOptions, source_of
from tests.rigs import referee
from tests.texts import padded, paragraphs, token_model, tokenizer, tokens
from tests.workloads import MiB, Workload, language_model, largest_passing, survives


def one_long_row():
    rows = [tokens(8)] * 2990 + [tokens(200)] + [tokens(8)] * 10
    return rows, padded, lambda size: rows[2990:2991] + rows[: size - 1]


def two_fields():
    rows = [(tokens(20), tokens(20))] * 3000
    rows[100], rows[2000], rows[50] = (tokens(100), tokens(2)), (tokens(2), tokens(90)), (tokens(70), tokens(70))

    def collate(pairs):
        return torch.cat([padded(column) for column in zip(*pairs, strict=True)], 1)

    return rows, collate, lambda size: [rows[100], rows[2000], *rows[: size - 2]]


def concatenated():
    rows = [tokens(int(3000 / (1 + index * 7 % 3000) ** 0.7) + 5) for index in range(3000)]
    return rows, torch.cat, lambda size: sorted(rows, key=len, reverse=True)[:size]


@pytest.mark.referee
@pytest.mark.parametrize("build", [one_long_row, two_fields, concatenated])
def test_the_answer_is_the_worst_cases(build):
    (rows, collate, worst), model = build(), token_model()

    def train(size):
        work = Workload(model, worst(size), lambda output, _: output.square().mean(), lambda r: (collate(r), tokens(0)))
        work.train(size)

    gc.collect()
    with referee.capacity(capacity := referee.live() + 24 * MiB):
        true = largest_passing(lambda size: survives(train, size), 3000)
        report = autobatch.tune(model, DataLoader(rows, collate_fn=collate), memory_limit=capacity, headroom=0)
    assert 0.95 * true <= report.batch_size <= true < 1000
    assert f"costliest of all {len(rows):,}" in " ".join(report.notes)


@pytest.mark.referee
@pytest.mark.parametrize("tokenized_in", ["the data set", "the collate function"])
def test_real_text_through_a_hugging_face_data_set_lasts_an_epoch(tokenized_in):
    import datasets
    from transformers import DataCollatorForLanguageModeling

    encode = functools.partial(tokenizer(), truncation=True, max_length=400)
    collator = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    texts = paragraphs()[:300]
    if tokenized_in == "the data set":
        loader = DataLoader(datasets.Dataset.from_dict(dict(encode(texts))), shuffle=True, collate_fn=collator)
    else:
        loader = DataLoader(texts, shuffle=True, collate_fn=lambda texts: collator([encode(text) for text in texts]))
    work = language_model("gpt2", 1, n_layer=1, n_embd=16, n_head=1, vocab_size=500, attn_pdrop=0)
    optimizer = torch.optim.AdamW(work.model.parameters())

    def epoch():
        for batch in autobatch.resize_loader(loader, report.batch_size):
            work.loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    limit = referee.live() + 48 * MiB
    report = autobatch.tune(work.model, loader, optimizer=optimizer, memory_limit=limit)
    assert 0.85 * limit < referee.peak_of(epoch) <= limit


class Counted(Dataset):
    def __init__(self, count, length_of):
        self.count, self.length_of, self.read = count, length_of, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return [1] * self.length_of(index)


def ticking(seconds):
    """A clock on which each sample takes that long."""
    ticks = itertools.count()
    return mock.patch.object(costliest, "time", SimpleNamespace(monotonic=lambda: next(ticks) * seconds))


@pytest.mark.parametrize("count", [10**5, 10**9])
@pytest.mark.parametrize(("length_of", "seen"), [(lambda index: 1 + index % 7, 9999), (lambda index: 4, 999)])
def test_the_scan_stops_in_time_and_sooner_where_all_agree(count, length_of, seen):
    dataset = Counted(count, length_of)
    with ticking(0.001):
        scan = source_of(DataLoader(dataset), ScanOptions(10)).scan
    assert (scan.seen, scan.is_complete) == (pytest.approx(seen, abs=1), False)
    assert {index * 20 // count for index in dataset.read[:100]} == set(range(20))


@pytest.mark.slow
def test_ten_times_the_data_takes_no_more_memory():
    peaks = []
    for count in (20_000, 200_000):
        dataset = Counted(count, lambda index: 1 + index % 7)
        dataset.read = SimpleNamespace(append=lambda _: None)
        tracemalloc.start()
        assert source_of(DataLoader(dataset, shuffle=True), ScanOptions(math.inf)).scan.is_complete
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_partial_scan_is_reported_and_points_to_the_decorator():
    loader = DataLoader(
        Counted(10**6, lambda index: 1 + index % 7), collate_fn=lambda rows: padded([*map(torch.tensor, rows)])
    )
    with ticking(0.01):
        report = autobatch.tune(token_model(), loader, scan_seconds=1, max_batch_size=4)
    assert "Only 100 of 1,000,000 samples" in report.notes[-1]
    assert "autobatch.train_step" in report.notes[-1]


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("way", ["scan", "lengths", "stream"])
def test_truncated_rows_are_tried_with_padding_since_a_mask_takes_memory(way):
    rows = [tokens(length) for length in [3, 6] * 20 + [9] * 40]
    options = ScanOptions(10, list(map(len, rows)) if way == "lengths" else None)
    dataset = Streamed(rows) if way == "stream" else rows
    assert source_of(DataLoader(dataset, collate_fn=padded), options).draw(4).sum(1).tolist() == [9, 6, 9, 9]
    assert len(source_of(DataLoader(dataset, collate_fn=torch.cat), options).draw(4)) == 36


def test_lengths_and_a_tensor_data_set_skip_the_scan():
    dataset = Counted(1000, lambda index: 1 + index % 100)
    source = source_of(
        DataLoader(dataset, collate_fn=list), ScanOptions(10, [1 + index % 100 for index in range(1000)])
    )
    assert set(dataset.read) == {98, 99}  # to see whether batches are padded
    assert [len(row) for row in source.draw(11)] == [100] * 10 + [99]
    with mock.patch.object(TensorDataset, "__getitem__", side_effect=AssertionError):
        assert source_of(DataLoader(TensorDataset(torch.ones(9))), ScanOptions(10)).scan.is_complete


def test_images_graphs_and_boxes_are_measured():
    from PIL import Image

    sample = Image.new("L", (4, 3)), SimpleNamespace(x=torch.ones(7, 2)), [{"box": [0, 0, 1, 1]}] * 5, "four", [1, 2]
    assert list(costliest.extents_of(sample).values()) == [(4, 3), (7, 2), (5, 4), (4,), (2,)]


@pytest.mark.slow
def test_an_endless_stream_is_scanned_for_a_bounded_time_and_has_a_ceiling():
    class Endless(IterableDataset):
        def __iter__(self):
            return (tokens(3 if index == 40 else 1) for index in itertools.count())

    shapes, model = [], token_model(1)
    model.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[1]))
    report = autobatch.tune(model, DataLoader(Endless(), collate_fn=padded), scan_seconds=0.2)
    assert (report.batch_size, report.limited_by, set(shapes)) == (65_536, "default_ceiling", {3})
