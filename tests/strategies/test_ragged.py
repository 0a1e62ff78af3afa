"""Batches in which some entries have a row for each image or patch, and not for each sample."""

import copy

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, logged

TEXT = {"vocab_size": 200, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE, START = 198, 199


def llava(counts):
    import transformers

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
    )
    batch = text_with([IMAGE] * 4, counts) | {"pixel_values": torch.randn(sum(counts), 3, 8, 8)}
    return transformers.LlavaForConditionalGeneration(config), batch


def qwen2_vl(counts):
    import transformers

    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
        text_config={**TEXT, "num_key_value_heads": 2, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 1},
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )
    batch = text_with([START, *[IMAGE] * 4], counts)
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).int()
    batch |= {
        "pixel_values": torch.randn(16 * sum(counts), 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * sum(counts)),
    }
    return transformers.Qwen2VLForConditionalGeneration(config), batch


def text_with(image_tokens, counts):
    ids = torch.randint(2, IMAGE, (len(counts), 24))
    for row, count in zip(ids, counts, strict=True):
        row[: len(image_tokens) * count] = torch.tensor(image_tokens * count)
    return {"input_ids": ids, "labels": ids.masked_fill(ids >= IMAGE, -100)}


@pytest.mark.parametrize(
    ("make", "counts", "strategy"),
    [
        (llava, [1] * 8, "accumulate"),
        (llava, [2] * 8, "accumulate"),
        (llava, [2, 2, 1, 1, 0, 1, 0, 1], "accumulate"),
        (llava, [3, 2, 1, 1, 0, 1, 0, 2], "accumulate"),
        (qwen2_vl, [3, 2, 1, 1, 0, 1, 0, 2], "inexact"),
    ],
)
def test_logits_that_do_not_fit_whole(make, counts, strategy):
    """Qwen2-VL loops over its images in Python, so its split is right but cannot be seen to be."""
    model, batch = make(counts)
    plain = copy.deepcopy(model)
    plain(**batch).loss.backward()
    step = autobatch.train_step(model)(lambda batch: model(**batch).loss)
    with inject_oom(model.lm_head, above=4) as fault, logged() as log:
        step(batch)
    assert (bool(fault.fired), step.strategy) == (True, strategy), log
    assert_within_rounding(gradients(model), gradients(plain))


AS_MANY_AS_ROWS = [[2, 1, 1, 1, 1, 1, 1, 0], [0, 1, 1, 1, 1, 1, 1, 2], [1, 1, 1, 2, 0, 1, 1, 1]]


@pytest.mark.parametrize("earlier", [[], [[1] * 8]], ids=["at first", "after one in each row"])
@pytest.mark.parametrize("uneven", AS_MANY_AS_ROWS, ids=str)
def test_as_many_images_as_rows_by_chance(earlier, uneven):
    model, _ = llava([1])
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: model(**batch).loss)
    with inject_oom(model.lm_head, above=4) as fault:
        for counts in (*earlier, uneven):
            plain(**(batch := llava(counts)[1])).loss.backward()
            step(batch)
            assert (bool(fault.fired), step.strategy) == (True, "accumulate")
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


class Captioner(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.embed, self.layers = nn.Embedding(200, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.fill = fill

    def forward(self, ids, images):
        return self.layers(self.fill(self.embed(ids), ids == IMAGE, images).cumsum(1))


FILLS = {
    "masked_scatter": lambda tokens, mask, images: tokens.masked_scatter(mask[..., None], images),
    "index_put": lambda tokens, mask, images: tokens.index_put((mask,), images),
}


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("uneven", AS_MANY_AS_ROWS, ids=str)
def test_chunks_do_not_get_equal_shares_of_the_images(uneven, fill):
    model = Captioner(FILLS[fill])
    plain, step = copy.deepcopy(model), autobatch.train_step(model, exact=True)(lambda batch: model(*batch).std())
    with inject_oom(model.layers[0], above=4) as fault:
        for counts in ([1] * 8, uneven):
            batch = text_with([IMAGE], counts)["input_ids"], torch.randn(8, 4)
            plain(*batch).std().backward()
            step(batch)
            assert (bool(fault.fired), step.strategy) == (True, "chunk")
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


@pytest.mark.parametrize("uneven", AS_MANY_AS_ROWS, ids=str)
def test_images_are_also_shared_out_anew_under_the_users_weights(uneven):
    model = Captioner(FILLS["masked_scatter"])
    plain = copy.deepcopy(model)
    step = autobatch.train_step(model, micro_batch_size=2, weight="rows")(lambda batch: model(*batch).mean())
    for counts in ([1] * 8, uneven):
        batch = text_with([IMAGE], counts)["input_ids"], torch.randn(8, 4)
        plain(*batch).mean().backward()
        step(batch)
    assert (step.strategy, step.stats.inexact_steps) == ("accumulate", 0)
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


def test_the_steps_own_error_still_shows_if_images_could_be_shared_out_in_another_way():
    def loss_of(batch):
        if (batch[0] == START).any():
            raise ValueError("a token that must not be there")
        return model(*batch).mean()

    model, ids = Captioner(FILLS["masked_scatter"]), text_with([IMAGE], AS_MANY_AS_ROWS[0])["input_ids"]
    ids[-1, -1] = START
    step = autobatch.train_step(model, micro_batch_size=4, weight="rows")(loss_of)
    with pytest.raises(ValueError, match="must not be there"):
        step((ids, torch.randn(8, 4)))


@pytest.mark.parametrize("reduce", [torch.mean, torch.std], ids=["accumulated", "chunked"])
def test_a_batch_with_an_entry_that_has_no_items_is_split(reduce):
    def loss_of(model, batch):
        return reduce(model(batch["ids"]).square())

    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4))
    batch = {"ids": torch.randint(10, (8, 3)), "boxes": torch.empty(0, 4)}
    loss_of(plain := copy.deepcopy(model), batch).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: loss_of(model, batch))
    with inject_oom(model[0], above=4) as fault:
        step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
