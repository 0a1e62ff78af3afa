"""Tiny Hugging Face trainers, and running one with less memory than it wants."""

import gc
import random
import tempfile
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from autobatch.transformers import attach
from tests.checks import assert_within_rounding, logged, weights
from tests.rigs import referee

WORDS = 1000
FOLDER = tempfile.TemporaryDirectory()
OPTIONS = {"output_dir": FOLDER.name, "use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
OPTIONS |= {"max_steps": 2, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.5, "per_device_train_batch_size": 16}


def tokenizer():
    vocabulary = {"[PAD]": 0, "[EOS]": 1, "[MASK]": 2} | {f"w{index}": index for index in range(3, WORDS)}
    core = Tokenizer(models.WordLevel(vocabulary, "[PAD]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "eos_token": "[EOS]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special
    )


def texts(count=64, longest=48, seed=0):
    chance = random.Random(seed)
    return [
        " ".join(f"w{chance.randrange(3, WORDS)}" for _ in range(chance.randint(4, longest))) + " "
        for _ in range(count)
    ]


def tokenized(count=64, **columns):
    columns = {**tokenizer()(texts(count)), **columns}
    return [{name: values[row] for name, values in columns.items()} for row in range(count)]


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config)


def bert_config():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    return transformers.BertConfig(vocab_size=WORDS, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)


def lora(**options):
    import peft

    return peft.LoraConfig(r=2, init_lora_weights=False, **options)


def causal(kind=transformers.Trainer, model=None, trainer_options=(), **options):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    arguments = transformers.TrainingArguments(**{**OPTIONS, **options})
    data = {"train_dataset": tokenized(), "eval_dataset": tokenized(32), "data_collator": collator}
    return kind(model or llama(), arguments, **data, **dict(trainer_options))


@contextmanager
def capacity_above(nbytes):
    gc.collect()
    with referee.capacity(referee.live() + int(nbytes)):
        yield


def run(make, action=lambda trainer: trainer.train(), room=None, **options):
    """With `room`, attached and in that many bytes above what the trainer holds."""
    transformers.set_seed(0)
    trainer = make()
    before, handle, results = weights(trainer.model), attach(trainer, **options) if room else None, []
    gc.collect()
    held, refused = referee.live(), referee.refused()
    with capacity_above(room) if room else nullcontext(), logged() as log:
        wanted = referee.peak_of(lambda: results.append(action(trainer))) - held
    moved = [after - start for after, start in zip(weights(trainer.model), before, strict=True)]
    refused = referee.refused() - refused
    return SimpleNamespace(
        trainer=trainer, handle=handle, moved=moved, wanted=wanted, refused=refused, log=log, result=results[0]
    )


def history(trainer):
    is_timed = ("runtime", "per_second", "time", "autobatch/", "flos")
    entries = trainer.state.log_history
    return [
        {key: value for key, value in each.items() if not any(word in key for word in is_timed)} for each in entries
    ]


def assert_same_in_half_the_memory(make, tolerance=1e-4, **options):
    plain = run(make)
    guarded = run(make, room=plain.wanted / 2, **options)
    assert guarded.refused
    assert not guarded.handle.stats.inexact_steps, guarded.log
    assert_within_rounding(guarded.moved, plain.moved, tolerance)
    assert history(guarded.trainer) == [pytest.approx(each, rel=tolerance, abs=1e-4) for each in history(plain.trainer)]
    guarded.strategy = guarded.handle._guards.policies["train"].strategy
    return guarded
