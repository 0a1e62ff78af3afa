"""Real architectures, tiny, from the packages that users have."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, logged
from tests.rigs import referee

transformers.logging.set_verbosity_error()
SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def from_config(auto, name, **options):
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(transformers.AutoConfig.for_model(name, **options))
    return model.eval()  # no dropout, so that gradients can be compared


def text(rows=8, length=10):
    """The first rows are full, so that some micro-batches need no attention mask."""
    ids = torch.randint(3, 64, (rows, length))
    mask = torch.arange(length) < torch.tensor([length] * 4 + list(range(2, rows - 2)))[:, None].clamp(max=length)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def classes(batch):
    return batch | {"labels": torch.randint(2, (8,))}


def with_peft(kind, **options):
    import peft

    return peft.get_peft_model(llama(), getattr(peft, kind)(task_type="CAUSAL_LM", **options)).eval()


def llama(**options):
    return from_config("CausalLM", "llama", **{**SMALL, "num_key_value_heads": 1, "pad_token_id": 0, **options})


def images():
    return {"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.randint(2, (8,))}


TRANSFORMERS = {
    "llama": (llama, text),
    "llama, eager attention": (lambda: llama(attn_implementation="eager"), text),
    "llama, given a count": (llama, lambda: text() | {"num_items_in_batch": torch.tensor(100)}),
    "llama, LoRA": (lambda: with_peft("LoraConfig", init_lora_weights=False), text),
    "llama, prompt tuning": (lambda: with_peft("PromptTuningConfig", num_virtual_tokens=3), text),
    "llama, classes": (
        lambda: from_config("SequenceClassification", "llama", **SMALL, pad_token_id=0),
        lambda: classes(text()),
    ),
    "gpt2": (lambda: from_config("CausalLM", "gpt2", n_layer=2, n_embd=16, n_head=2, vocab_size=64), text),
    "opt": (lambda: from_config("CausalLM", "opt", **SMALL, ffn_dim=32, word_embed_proj_dim=16), text),
    "bloom": (lambda: from_config("CausalLM", "bloom", hidden_size=16, n_layer=2, n_head=2, vocab_size=64), text),
    "gemma2": (lambda: from_config("CausalLM", "gemma2", **SMALL, num_key_value_heads=1, head_dim=8), text),
    "t5": (
        lambda: from_config(
            "Seq2SeqLM", "t5", num_layers=1, d_model=16, d_ff=16, d_kv=8, vocab_size=64, decoder_start_token_id=0
        ),
        text,
    ),
    "bert, masked": (lambda: from_config("MaskedLM", "bert", **SMALL), text),
    "roberta, tokens": (lambda: from_config("TokenClassification", "roberta", **SMALL, num_labels=64), text),
    "bert, a count that it ignores": (
        lambda: from_config("SequenceClassification", "bert", **SMALL),
        lambda: classes(text()) | {"num_items_in_batch": torch.tensor(8)},
    ),
    "vit": (lambda: from_config("ImageClassification", "vit", **SMALL, image_size=32, patch_size=8), images),
    "swin": (
        lambda: from_config(
            "ImageClassification", "swin", image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4
        ),
        images,
    ),
    "convnext": (
        lambda: from_config("ImageClassification", "convnext", hidden_sizes=[8, 8], depths=[1, 1], num_stages=2),
        images,
    ),
}


def same_gradient(model, loss, batch, failing, above=2, **options):
    """The step, once it has given the gradient of an undisturbed copy."""
    plain = copy.deepcopy(model)
    expected = loss(plain, batch)
    expected.backward()
    step = autobatch.train_step(model, **options)(lambda batch: loss(model, batch))
    with inject_oom(failing, above=above) as fault, logged() as log:
        actual = step(batch)
    assert fault.fired
    assert not step.stats.inexact_steps, log
    assert_within_rounding([actual], [expected.detach()])
    assert_within_rounding(gradients(model), gradients(plain))
    return step


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_accumulate_and_see_each_row_once(name):
    model, batch = (make() for make in TRANSFORMERS[name])
    step, rows = same_gradient(model, lambda model, batch: model(**batch).loss, batch, model), []
    with model.register_forward_pre_hook(lambda _, __, given: rows.append(len(given["labels"])), with_kwargs=True):
        step(batch)
    assert (step.strategy, rows) == ("accumulate", [2] * 4)


def test_a_loss_of_ones_own_on_a_hugging_face_model_is_not_weighted_by_its_labels():
    def loss(model, batch):
        return model(**batch).logits.square().mean()

    model = llama()
    assert same_gradient(model, loss, text(), model).strategy == "accumulate"


def within(share, model, loss, batch):
    """As `same_gradient`, in this share of the memory that the step wants."""
    plain, held = copy.deepcopy(model), referee.live()
    torch.manual_seed(1)
    wanted = referee.peak_of(lambda: loss(plain, batch).backward()) - held
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))
    gc.collect()
    torch.manual_seed(1)
    with referee.capacity(referee.live() + int(share * wanted)):
        step(batch)
    assert step.stats.recoveries
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    return step


@pytest.mark.referee
def test_the_logits_of_two_rows_need_never_fit():
    model, batch = llama(vocab_size=20_000), text(length=64)
    step = within(0.19, model, lambda model, batch: model(**batch).loss, batch)
    assert (step.strategy, step.micro_batch_size) == ("accumulate", 1)


@pytest.mark.referee
def test_experts_with_their_router_loss():
    model = from_config(
        "CausalLM",
        "mixtral",
        **{**SMALL, "num_hidden_layers": 6, "intermediate_size": 256},
        num_key_value_heads=2,
        num_local_experts=4,
    )
    step = within(0.6, model, lambda model, batch: model(**batch, output_router_logits=True).loss, text(16, 64))
    assert step.strategy in ("chunk", "checkpoint")


@pytest.mark.parametrize("rest", [{}, {"position_ids": torch.arange(10)[None]}], ids=["alone", "with positions"])
def test_an_inexact_split_of_experts_keeps_sequences_whole(rest):
    model = from_config("CausalLM", "mixtral", **SMALL, num_key_value_heads=2, num_local_experts=2)
    plain, step, batch = copy.deepcopy(model), autobatch.train_step(model)(lambda batch: model(**batch).loss), text()
    with inject_oom(model.lm_head, above=4) as fault:
        step(batch | rest)
    plain(**batch, **rest).loss.backward()
    assert (step.strategy, fault.fired > 0) == ("inexact", True)
    assert_within_rounding(gradients(model), gradients(plain))


def test_nor_are_they_cut_if_only_the_batchs_size_shows_that_rows_meet():
    def loss(model, ids):
        return model(ids).logits.square().mean() * (1 + len(ids) // 8)

    model, ids = llama(), text()["input_ids"]
    plain, step = copy.deepcopy(model), autobatch.train_step(model)(lambda ids: loss(model, ids))
    with inject_oom(model.lm_head, above=4) as fault:
        step(ids)
    for half in ids.chunk(2):
        (loss(plain, half) / 2).backward()
    assert (step.strategy, fault.fired > 0) == ("inexact", True)
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.referee
def test_one_long_row_with_dropout_and_a_cache_of_keys_and_values():
    model = llama(num_hidden_layers=8, intermediate_size=256, attention_dropout=0.1).train()
    ids = torch.randint(64, (1, 256))
    assert (
        within(0.4, model, lambda model, ids: model(ids, labels=ids, use_cache=True).loss, ids).strategy == "checkpoint"
    )


@pytest.mark.parametrize("route", ["strategy", "by hand", "search"])
def test_a_failed_attempt_with_checkpoints_and_a_cache_frees_its_activations(route):
    model, ids, keys = llama().train(), torch.randint(64, (1, 16)), []

    def loss(ids):
        output = model(ids, labels=ids, use_cache=True)
        is_checkpointed = "forward" in vars(model.model.layers[0])
        if is_checkpointed and not keys:
            keys.append(weakref.ref(output.past_key_values.layers[0].keys))
        elif is_checkpointed:
            return output.loss
        raise torch.OutOfMemoryError("CUDA out of memory.")

    if route != "strategy":
        autobatch.checkpoint_activations(model, model.model.layers)
    if route == "search":
        autobatch.find_batch_size(model, torch.utils.data.DataLoader(ids.expand(4, -1)), step=loss)
    else:
        autobatch.train_step(model)(loss)(ids)
    gc.collect()
    assert [each() is None for each in keys] == [True]


@pytest.mark.referee
def test_a_res_net_keeps_the_whole_batchs_statistics():
    import torchvision

    model = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [8, 1, 1, 1], num_classes=2)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 2)
    batch = torch.randn(24, 3, 64, 64), torch.randint(2, (24,))
    assert (
        within(0.6, model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), batch).strategy
        == "checkpoint"
    )


@pytest.mark.slow
@pytest.mark.referee
def test_a_detector_with_its_targets_as_a_further_argument():
    import torchvision
    from torchvision.models.detection import anchor_utils

    backbone = nn.Sequential(
        nn.Conv2d(3, 32, 1),
        *(nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GELU()) for _ in range(12)),
        nn.AvgPool2d(8),
    )
    backbone.out_channels = 32
    anchors = anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    model = torchvision.models.detection.RetinaNet(backbone, 3, min_size=64, max_size=64, anchor_generator=anchors)
    pictures = [torch.rand(3, 64, 64) for _ in range(4)]
    targets = [
        {"boxes": torch.tensor([[i, i, 20.0 + 5 * j, 30] for j in range(4)]), "labels": torch.ones(4).long()}
        for i in range(4)
    ]
    plain, held = copy.deepcopy(model), referee.live()
    wanted = referee.peak_of(lambda: sum(plain(pictures, targets).values()).backward()) - held
    step = autobatch.train_step(model, exact=True)(model)
    with referee.capacity(referee.live() + int(0.7 * wanted)):
        losses = step(pictures, targets)
    assert step.stats.recoveries
    torch.testing.assert_close(losses, plain(pictures, targets))
    assert_within_rounding(gradients(model), gradients(plain), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "num_return_sequences": 2}, {"as_text": True}])
def test_generation_gives_the_whole_batchs_sequences(options):
    options, model = dict(options), llama(pad_token_id=63, eos_token_id=list(range(1, 12)), initializer_range=0.5)
    as_text, batch = (
        options.pop("as_text", False),
        {key: value.flip(1) for key, value in text().items() if key != "labels"},
    )

    def generate(batch):
        sequences = model.generate(**batch, max_new_tokens=12, do_sample=False, **options)
        return (
            [" ".join(str(token) for token in row if token != 63) for row in sequences.tolist()]
            if as_text
            else sequences
        )

    expected, step = generate(batch), autobatch.infer_step(model)(generate)
    with inject_oom(model, above=4 if options else 2) as fault, logged() as log:
        actual = step(batch)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate"), log
    assert actual == expected if as_text else assert_identical(actual, expected) is None
