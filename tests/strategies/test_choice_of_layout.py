"""Batches whose likeliest rows are the wrong ones, such as an image's channels or boxes, under real errors."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, logged
from tests.rigs import referee

pytestmark = pytest.mark.referee


def detector():
    from torchvision.models.detection import RetinaNet, anchor_utils

    backbone = nn.Sequential(nn.Conv2d(3, 256, 1), nn.GELU(), nn.AvgPool2d(16), nn.Conv2d(256, 8, 1))
    backbone.out_channels = 8
    anchors = anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    return RetinaNet(backbone, 3, min_size=64, max_size=64, anchor_generator=anchors, score_thresh=0.0)


def pictures(count, *, of_one_size):
    sides = [64 if of_one_size else 48 + 16 * (index % 3) for index in range(count)]
    return [torch.rand(3, side, side) for side in sides]


def with_room_for(share, plain, step):
    """The results of both, where `step` gets this share of the memory that `plain` took."""
    held, results = referee.live(), []
    wanted = referee.peak_of(lambda: results.append(plain())) - held
    with referee.capacity(referee.live() + int(share * wanted)):
        return step(), results[0]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "of_one_size"), [(6, True), (8, False), (16, True)])
def test_a_detector_predicts_for_a_few_images_at_a_time(count, of_one_size):
    model, images = detector().eval(), pictures(count, of_one_size=of_one_size)
    step = autobatch.infer_step(model, exact=True)(model)
    found, expected = with_room_for(0.6, lambda: torch.no_grad()(model)(images), lambda: step(images))
    assert step.stats.recoveries
    assert len(found) == count
    torch.testing.assert_close([each["scores"] for each in found], [each["scores"] for each in expected])


@pytest.mark.slow
@pytest.mark.parametrize("boxes", [[2] * 8, [1, 3, 2, 3, 5, 3, 1, 4]], ids=["as many boxes", "any number"])
def test_a_detector_is_trained_in_chunks_of_images(boxes):
    model, images = detector(), pictures(8, of_one_size=len(set(boxes)) == 1)
    corners = [20 * torch.rand(count, 2) for count in boxes]
    targets = [{"boxes": torch.cat([each, each + 20], 1), "labels": torch.ones(len(each)).long()} for each in corners]
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: model(*batch))
    with_room_for(0.4, lambda: sum(plain(images, targets).values()).backward(), lambda: step((images, targets)))
    assert (step.strategy, step.stats.recoveries > 0) == ("chunk", True)
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


def test_running_out_on_a_few_rows_of_a_table_does_not_hide_the_real_rows():
    model = nn.Sequential(nn.Linear(4, 4096), nn.GELU(), nn.Linear(4096, 4))
    batch = {"keys": torch.randn(5, 4), "values": torch.randn(5), "queries": torch.randn(256, 4)}

    def loss_of(model, batch):
        scores = model(batch["queries"]) @ batch["keys"].T
        assert scores.numpy(force=True).shape == scores.shape  # which fake tensors cannot pass
        return F.softplus(scores.softmax(1) @ batch["values"]).mean()

    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: loss_of(model, batch))
    with_room_for(0.25, lambda: loss_of(plain, batch).backward(), lambda: step(batch))
    assert step.stats.recoveries
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


@pytest.mark.parametrize("loops_over_images", [False, True])
def test_images_are_chunked_although_their_boxes_could_be_split(loops_over_images):
    """As in YOLO's batches, where the boxes of all images stand in one tensor."""
    model = nn.Sequential(nn.Conv2d(3, 256, 1), nn.SiLU(), nn.AvgPool2d(8), nn.Conv2d(256, 4, 1))
    owners = torch.tensor([0, 0, 1, 3, 3, 3, 4, 5, 6, 7, 7])
    batch = {"images": torch.rand(8, 3, 32, 32), "owners": owners, "boxes": torch.rand(11, 4), "weights": owners + 1.0}

    def loss_of(model, batch):
        found = model(batch["images"]).mean((2, 3))
        if loops_over_images:
            errors = sum((row - batch["boxes"]) * (batch["owners"] == i)[:, None] for i, row in enumerate(found))
        else:
            errors = found[batch["owners"]] - batch["boxes"]
        return (errors.square().sum(1) * batch["weights"]).mean()

    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: loss_of(model, batch))
    with_room_for(0.4, lambda: loss_of(plain, batch).backward(), lambda: step(batch))
    assert (step.strategy, step.stats.recoveries > 0) == ("chunk", True)
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


class Encoder(nn.Module):
    """Time steps meet in it, though not in its small first part."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
        self.wide = nn.Parameter(torch.randn(4, 2048) / 8)

    def forward(self, time_first):
        return (self.embed(time_first).cumsum(0) @ self.wide).tanh().mean(0)


def test_a_batch_that_has_time_first_is_chunked_by_its_rows():
    def loss_of(model, batch):
        features = model(batch)
        return F.cross_entropy(features @ features.T / 2048, torch.arange(len(features)))

    model, batch = Encoder(), torch.randn(40, 32, 3)
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: loss_of(model, batch))
    with_room_for(0.3, lambda: loss_of(plain, batch).backward(), lambda: step(batch))
    assert (step.strategy, step.stats.recoveries > 0) == ("chunk", True)
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


class Recurrent(nn.Module):
    """Nothing in it keeps time steps apart."""

    def __init__(self):
        super().__init__()
        self.embed, self.wide = nn.Embedding(10, 4), nn.Parameter(torch.randn(4, 1024) / 2)

    def forward(self, ids):
        return (self.embed(ids).cumsum(1) @ self.wide).tanh().mean(1)


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("lengths", [(24, 24), (32, 32), (20, 28, 18)], ids=["fixed", "as many as rows", "varying"])
def test_token_lists_that_were_collated_by_position_are_split_by_their_rows(lengths, has_labels):
    def loss_of(model, batch):
        features = model(torch.stack(batch["ids"], 1))
        return F.cross_entropy(features, batch["label"]) if has_labels else features.square().mean()

    model = Recurrent()
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: loss_of(model, batch))
    for length in lengths:
        samples = [{"ids": torch.randint(10, (length,)).tolist()} for _ in range(32)]
        batch = default_collate([each | {"label": each["ids"][0]} for each in samples] if has_labels else samples)
        with_room_for(0.3, lambda batch=batch: loss_of(plain, batch).backward(), partial(step, batch))
        assert (step.strategy, step.stats.recoveries > 0) == ("accumulate", True)
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


def test_a_time_first_lstm_is_chunked_although_its_workspace_outweighs_its_rows():
    def loss_of(model, batch):
        return model(batch)[0].pow(3).std()

    model, batch = nn.LSTM(8, 8), torch.randn(5, 6, 8)
    loss_of(plain := copy.deepcopy(model), batch).backward()
    step = autobatch.train_step(model, micro_batch_size=3)(lambda batch: loss_of(model, batch))
    step(batch)
    assert (step.strategy, step.micro_batch_size) == ("chunk", 3)
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


@pytest.mark.parametrize("options", [{"device": "meta"}, {"dtype": torch.cfloat}], ids=["meta", "complex"])
def test_an_entry_that_can_hold_no_row_numbers_does_not_stop_chunking(options):
    model, batch = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), (torch.randn(12, 4), torch.ones(5, **options))
    (plain := copy.deepcopy(model))(batch[0]).std().backward()
    step = autobatch.train_step(model, micro_batch_size=3)(lambda batch: model(batch[0]).std())
    step(batch)
    assert step.strategy == "chunk"
    assert_within_rounding(gradients(model), gradients(plain))


class Positions(nn.Module):
    def forward(self, positions):
        return positions.unsqueeze(-1).sin()


class Attentive(nn.Module):
    """Both its rows and its time steps meet, so only its parts can be chunked."""

    def __init__(self, time, *, has_parts):
        super().__init__()
        self.time, self.positions, self.head = time, Positions(), nn.Linear(3, 2)
        self.embed = nn.Sequential(nn.Linear(3, 3), nn.Tanh()) if has_parts else nn.Linear(3, 3)
        self.pooled = nn.Sequential(nn.Tanh()) if has_parts else nn.Tanh()

    def forward(self, x, positions=None):
        positions = torch.arange(x.size(self.time)).unsqueeze(1 - self.time) if positions is None else positions
        features = self.head(self.pooled((self.embed(x) + self.positions(positions)).mean(self.time)))
        return (features @ features.T).logsumexp(1).mean()


@pytest.mark.parametrize(
    ("time", "has_parts", "has_positions"), [(1, True, False), (1, False, False), (1, False, True), (0, True, False)]
)
def test_a_positional_embedding_does_not_make_an_inexact_split_cut_time(time, has_parts, has_positions):
    model, x = Attentive(time, has_parts=has_parts), torch.randn(8, 10, 3).transpose(0, 1 - time)
    rest = {"positions": torch.arange(10)[None]} if has_positions else {}
    plain, step = copy.deepcopy(model), autobatch.train_step(model)(lambda batch: model(**batch))
    with inject_oom(model.head, above=4) as fault, logged() as log:
        step({"x": x, **rest})
    for half in x.chunk(2, 1 - time):
        (plain(half, **rest) / 2).backward()
    assert (step.strategy, fault.fired > 0) == ("inexact", True)
    assert_within_rounding(gradients(model), gradients(plain))
    assert any("batch['x'] is split along dimension 1" in each for each in log) == (time == 0)
