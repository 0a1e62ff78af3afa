"""Later batches that have the analysed one's types, but more entries, or longer axes."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import autobatch
from autobatch.guard import analyses
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.rigs import referee

ROWS = 12


def views(count, rows=ROWS):
    return [torch.randn(rows, 8) for _ in range(count)]


def sum_over_views(model, batch):
    return sum(model(view).square().sum() for view in batch)


def stacked_views(model, batch):
    return model(torch.cat(batch)).square().sum()


def sum_over_named_views(model, batch):
    return sum_over_views(model, [view for group in batch for view in group.values()])


def sum_over_given_views(model, batch):
    return sum_over_views(model, [view for view in batch if view is not None])


def scaled(model, batch):
    return (model(batch["x"]) * batch["scale"]).square().sum()


def named(*groups):
    return [dict(zip(names, views(len(names)), strict=True)) for names in groups]


CASES = {
    "one more view": (sum_over_views, lambda: [views(3), views(4), views(2)]),
    "one more view to stack": (stacked_views, lambda: [views(3), views(4), views(2)]),
    "one more view in a nested list": (
        lambda model, batch: sum_over_views(model, batch[0] + batch[1]),
        lambda: [[views(1), views(2)], [views(1), views(3)]],
    ),
    "one more key in the second view": (sum_over_named_views, lambda: [named("a", "ab"), named("a", "abc")]),
    "a view where there was none": (sum_over_given_views, lambda: [[*views(3), None], views(4)]),
    "rows where one was broadcast": (
        scaled,
        lambda: [{"x": torch.randn(ROWS, 8), "scale": torch.randn(rows, 4)} for rows in (1, ROWS, 1)],
    ),
}


def small_model(width=8):
    return nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 4))


def with_plain_twin(model, loss_of, **options):
    plain = copy.deepcopy(model)
    return plain, autobatch.train_step(model, exact=True, **options)(lambda batch: loss_of(model, batch))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", CASES)
def test_rows_in_a_new_place_are_split_too(name, size):
    (loss_of, batches), model = CASES[name], small_model()
    plain, step = with_plain_twin(model, loss_of, micro_batch_size=size)
    for count, batch in enumerate(batches(), 1):
        loss_of(plain, batch).backward()
        step(batch)
        assert_within_rounding(gradients(model), gradients(plain))
        assert (step.strategy, step.stats.split_steps) == ("accumulate", count)


def test_a_new_view_with_fewer_rows_is_not_counted_in_each_micro_batch():
    model = small_model()
    plain, step = with_plain_twin(model, sum_over_views, micro_batch_size=4)
    for batch in (views(3), views(3) + views(1, rows=5)):
        sum_over_views(plain, batch).backward()
        step(batch)
        assert_within_rounding(gradients(model), gradients(plain))
    assert step.stats.split_steps


def test_a_table_that_has_as_many_entries_as_rows_by_chance_stays_whole():
    def loss_of(model, batch):
        return (model(batch["x"]) @ batch["one"].T @ batch["other"]).square().mean()

    model = small_model()
    plain, step = with_plain_twin(model, loss_of, micro_batch_size=4)
    with mock.patch.object(analyses, "analyse", wraps=analyses.analyse) as analyse:
        for entries, width in ((7, 4), (ROWS, 4), (7, ROWS)):
            batch = {"x": torch.randn(ROWS, 8), "one": torch.randn(entries, 4), "other": torch.randn(entries, width)}
            loss_of(plain, batch).backward()
            step(batch)
    assert (step.strategy, analyse.call_count) == ("accumulate", 1)
    assert_within_rounding(gradients(model), gradients(plain))


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = small_model()

    def forward(self, x):
        return self.layers(x).view(-1, 4)


def regrouped(model, x):
    return model(x.transpose(0, 1).contiguous()).view(len(x), -1, 4).cumsum(1).square().mean()


def tiled_weights(model, x):
    return (model(x) * x[:, 0, :4].repeat(x.shape[1], 1)).square().mean()


def compared_in_time_order(model, x):
    time_first = x.transpose(0, 1).contiguous()
    return (model(time_first) - time_first.view(-1, 8)[:, :4]).std()


@pytest.mark.parametrize("loss_of", [regrouped, tiled_weights, compared_in_time_order])
def test_a_single_time_step_does_not_vouch_for_several(loss_of):
    model = TimeFirst()
    plain, step = with_plain_twin(model, loss_of, micro_batch_size=4)
    for length in (1, 5, 1):
        loss_of(plain, batch := torch.randn(ROWS, length, 8)).backward()
        step(batch)
        assert step.stats.split_steps
        assert_within_rounding(gradients(model), gradients(plain))


LENGTHS = [1, 4, 3, 4, 2, 4, 4, 4, 3, 4, 4, 4]


def sequences(lengths):
    return [torch.randn(length, 8) for length in lengths]


def padded(model, batch):
    return compared_in_time_order(model, pad_sequence(batch, batch_first=True))


def trimmed(model, batch):
    return compared_in_time_order(model, batch[0][:, : int(batch[1].max())])


@pytest.mark.parametrize(
    ("loss_of", "batches"),
    [
        (padded, lambda: [sequences(LENGTHS)]),
        (padded, lambda: [sequences([1] * ROWS), sequences([4] * ROWS)]),
        (trimmed, lambda: [(torch.randn(ROWS, 6, 8), torch.tensor(LENGTHS))]),
    ],
    ids=["the first row", "the first batch", "the first row once trimmed"],
)
def test_a_sequence_of_one_token_does_not_vouch_for_longer_ones(loss_of, batches):
    model = TimeFirst()
    plain, step = with_plain_twin(model, loss_of, micro_batch_size=4)
    for batch in batches():
        loss_of(plain, batch).backward()
        step(batch)
        assert step.strategy == "chunk"
        assert_within_rounding(gradients(model), gradients(plain))


def test_outputs_of_several_time_steps_keep_their_order_after_one_was_analysed():
    model = TimeFirst()
    step = autobatch.infer_step(model, micro_batch_size=4, exact=True)(model)
    for length in (1, 5):
        batch = torch.randn(length, ROWS, 8)
        torch.testing.assert_close(step(batch), model(batch))
    assert step.stats.split_steps == 2


@pytest.mark.referee
def test_a_growing_number_of_views_under_real_errors():
    model = small_model(width=4096)
    plain, step = with_plain_twin(model, sum_over_views)
    refused = referee.refused()
    for count in (3, 4, 8, 2):
        batch, held = views(count, rows=64), referee.live()
        wanted = referee.peak_of(lambda batch=batch: sum_over_views(plain, batch).backward()) - held
        with referee.capacity(referee.live() + wanted // 2):
            step(batch)
        assert_within_rounding(gradients(model), gradients(plain))
    assert (step.strategy, step.stats.split_steps, referee.refused() > refused) == ("accumulate", 4, True)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = small_model()

    def forward(self, x, scale):
        return self.layers(x) * scale


def one_scale_if_all_agree(model, batch):
    x, scale, _ = batch
    return model(x, scale[:1] if (scale == scale[0]).all() else scale).std(0).sum()


def distinct_scales(model, batch):
    return model(batch[0], batch[1].unique(dim=0)).std(0).sum()


def one_scale_at_first(model, batch):
    x, scale, is_first = batch
    return model(x, scale[:1] if is_first else scale).std(0).sum()


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("loss_of", [one_scale_if_all_agree, distinct_scales, one_scale_at_first])
def test_a_module_is_not_chunked_with_rows_in_an_input_that_was_broadcast(loss_of, size):
    model = Scaled()
    plain, step = with_plain_twin(model, loss_of, micro_batch_size=size)
    for is_first in (True, False):
        batch = torch.randn(ROWS, 8), torch.randn(ROWS, 4), is_first
        loss_of(plain, batch).backward()
        with inject_oom(model.layers[0], above=size) as fault:
            step(batch)
        assert (step.strategy, fault.fired) == ("chunk", 0)
        assert_within_rounding(gradients(model), gradients(plain))


def test_an_input_that_no_row_makes_longer_is_not_analysed_for_every_batch():
    model = Scaled()
    _, step = with_plain_twin(model, distinct_scales, micro_batch_size=4)
    with mock.patch.object(analyses, "analyse", wraps=analyses.analyse) as analyse:
        for _ in range(5):
            step((torch.randn(ROWS, 8), torch.randn(ROWS, 4)))
    assert (step.stats.split_steps, analyse.call_count) == (5, 3)
