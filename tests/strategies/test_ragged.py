"""Batches in which some entries have a row for each image or patch, and not for each sample."""

import copy

import pytest
import torch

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
