"""`attach` on TRL's and sentence-transformers' trainers."""

import tempfile

import pytest
import transformers
from datasets import Dataset

from tests.trainers import runs
from tests.trainers.runs import assert_same_in_half_the_memory

pytestmark = [pytest.mark.referee, pytest.mark.slow, pytest.mark.xdist_group("trainers")]
OPTIONS = {**runs.OPTIONS, "bf16": False, "gradient_accumulation_steps": 2}


def saved(model):
    """TRL loads its reference model by name."""
    folder = tempfile.mkdtemp(dir=runs.FOLDER.name)
    model.save_pretrained(folder)
    runs.tokenizer().save_pretrained(folder)
    return folder


def peft_config(has_lora):
    return {"peft_config": runs.lora(task_type="CAUSAL_LM") if has_lora else None, "processing_class": runs.tokenizer()}


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("form", ["padded", "packing", "padding_free"])
def test_sft(form, has_lora):
    import trl

    def make():
        options = {"padded": {}, "packing": {"packing": True, "max_length": 64}}
        arguments = trl.SFTConfig(**OPTIONS, **options.get(form, {"padding_free": True, "max_length": None}))
        data = Dataset.from_dict({"text": runs.texts(160)})
        return trl.SFTTrainer(runs.llama(), arguments, train_dataset=data, **peft_config(has_lora))

    assert assert_same_in_half_the_memory(make).trainer.state.log_history[0]["num_tokens"]


@pytest.mark.parametrize("has_lora", [False, True])
def test_dpo(has_lora):
    import trl

    def make():
        data = {name: runs.texts(longest=24, seed=seed) for seed, name in enumerate(("prompt", "chosen", "rejected"))}
        arguments = trl.DPOConfig(**OPTIONS)
        return trl.DPOTrainer(
            saved(runs.llama()), args=arguments, train_dataset=Dataset.from_dict(data), **peft_config(has_lora)
        )

    assert_same_in_half_the_memory(make, 1e-3)


def grpo(has_lora, **options):
    import trl

    arguments = trl.GRPOConfig(**{**OPTIONS, "num_generations": 4, "max_completion_length": 24, **options})
    data = Dataset.from_dict({"prompt": runs.texts(longest=8)})

    def reward(completions, **_):
        return [float(each.count("1")) for each in completions]

    return trl.GRPOTrainer(saved(runs.llama()), reward, arguments, data, **peft_config(has_lora))


@pytest.mark.parametrize("has_lora", [False, True])
def test_grpo(has_lora):
    assert_same_in_half_the_memory(lambda: grpo(has_lora, beta=0.1), 1e-3)


def test_grpos_generation_is_split_too():
    from autobatch.testing import inject_oom
    from autobatch.transformers import attach

    trainer = grpo(False, max_completion_length=4)
    handle = attach(trainer)
    with inject_oom(trainer.model.model.norm, above=16) as fault:
        trainer.train()
    assert (bool(fault.fired), trainer.state.global_step, handle.stats.recoveries) == (True, 2, 0)
    assert handle._guards.policies["model.generate"].strategy == "accumulate"


@pytest.mark.parametrize("has_lora", [False, True])
def test_in_batch_negatives(has_lora):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def make():
        model = st.SentenceTransformer(saved(transformers.BertModel(runs.bert_config())), device="cpu")
        if has_lora:
            model.add_adapter(runs.lora())
        data = Dataset.from_dict({"anchor": runs.texts(), "positive": runs.texts(seed=1)})
        arguments = st.SentenceTransformerTrainingArguments(**OPTIONS)
        return st.SentenceTransformerTrainer(model, arguments, data, loss=MultipleNegativesRankingLoss(model))

    assert assert_same_in_half_the_memory(make, 1e-3).strategy == "chunk"
