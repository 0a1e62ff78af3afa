"""`attach` on Transformers' own trainers."""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn import functional as F

import autobatch
from autobatch.distributed.model import WrappedModel
from autobatch.step import update
from autobatch.testing import inject_oom
from autobatch.transformers import attach
from tests.checks import assert_identical, assert_within_rounding, logged, oom, weights
from tests.rigs.pool import ROOT, free_port, run_to_the_end, torchrun
from tests.trainers import runs
from tests.trainers.runs import assert_same_in_half_the_memory, causal, history, run

pytestmark = [pytest.mark.referee, pytest.mark.xdist_group("trainers")]


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, logits = inputs.pop("labels"), model(**inputs).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), torch.linspace(1, 2, runs.WORDS))


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**self._prepare_inputs(inputs)).loss * 3
        loss.backward()
        return loss.detach()


class ChangesGradients(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.clamp_(-1e-3, 1e-3)
        return loss


def summed(outputs, labels, num_items_in_batch):
    scores = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(scores, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


def bert(kind, trainer=transformers.Trainer, data=None, collator=None):
    arguments = transformers.TrainingArguments(**runs.OPTIONS, gradient_accumulation_steps=2)
    collator = collator or transformers.DataCollatorWithPadding(runs.tokenizer())
    data = data or runs.tokenized(labels=[index % 2 for index in range(64)])
    return trainer(kind(runs.bert_config()), arguments, train_dataset=data, data_collator=collator)


def seq2seq(has_lora=False, **options):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=runs.WORDS, decoder_start_token_id=0, **sizes)
    model, tokenizer = transformers.T5ForConditionalGeneration(config), runs.tokenizer()
    model = with_lora(model) if has_lora else model
    data = runs.tokenized(labels=tokenizer(runs.texts(seed=1, longest=24))["input_ids"])
    arguments = transformers.Seq2SeqTrainingArguments(**runs.OPTIONS, **options)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.Seq2SeqTrainer(model, arguments, collator, data, data, processing_class=tokenizer)


def with_lora(model):
    import peft

    return peft.get_peft_model(
        model, runs.lora(task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM")
    )


def with_scaler():
    trainer = causal(gradient_accumulation_steps=2)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)  # Accelerate makes one only for a GPU
    trainer.accelerator.native_amp = True
    trainer.accelerator.state._mixed_precision = "fp16"
    return trainer


ADDITIVE = {
    "accumulation": lambda: causal(gradient_accumulation_steps=2, warmup_steps=0),
    "label smoothing": lambda: causal(label_smoothing_factor=0.1),
    "compute_loss_func": lambda: causal(trainer_options={"compute_loss_func": summed}),
    "own compute_loss": lambda: causal(OwnLoss),
    "own training_step": lambda: causal(OwnStep),
    "checkpointing": lambda: causal(gradient_checkpointing=True),
    "classification": lambda: bert(transformers.BertForSequenceClassification),
    "random masks": lambda: bert(
        transformers.BertForMaskedLM,
        data=runs.tokenized(),
        collator=transformers.DataCollatorForLanguageModeling(runs.tokenizer()),
    ),
    "LoRA": lambda: causal(model=with_lora(runs.llama())),
    "seq2seq": seq2seq,
    "seq2seq with LoRA": lambda: seq2seq(has_lora=True),
}


@pytest.mark.parametrize(
    "name", [each if each == "accumulation" else pytest.param(each, marks=pytest.mark.slow) for each in ADDITIVE]
)
def test_the_same_run_by_accumulation(name):
    guarded = assert_same_in_half_the_memory(ADDITIVE[name])
    assert guarded.strategy == "accumulate", guarded.log
    assert guarded.trainer.state.log_history[0]["autobatch/recoveries"] >= 1


@pytest.mark.slow
@pytest.mark.spoils_workers
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision):
    guarded = assert_same_in_half_the_memory(with_scaler if precision == "fp16" else lambda: causal(bf16=True), 2e-2)
    assert guarded.strategy == "accumulate", guarded.log


@pytest.mark.slow
def test_a_step_that_uses_its_gradients_runs_once():
    guarded = assert_same_in_half_the_memory(lambda: bert(transformers.BertForSequenceClassification, ChangesGradients))
    assert guarded.strategy in ("chunk", "checkpoint")


@pytest.mark.slow
def test_with_enough_memory_nothing_changes_and_detach_leaves_nothing():
    plain, guarded = run(causal), run(causal, room=2**32)
    assert_identical(guarded.moved, plain.moved)
    guarded.handle.detach()
    assert vars(guarded.trainer).keys() == vars(plain.trainer).keys()


@pytest.mark.slow
def test_micro_batches_are_padded_only_to_their_own_longest_row():
    trainer, shapes = causal(max_steps=1), []
    trainer.model.lm_head.register_full_backward_pre_hook(lambda _, grads: shapes.append(grads[0].shape[:2]))
    attach(trainer, micro_batch_size=4)
    trainer.train()
    lengths = [length for rows, length in shapes if rows == 4]
    assert len(lengths) == 4
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[-1] <= lengths[0] / 2


@pytest.mark.slow
def test_the_first_updates_state_is_made_room_for_and_a_failed_update_is_named():
    trainer = causal(optim="adamw_torch")
    attach(trainer)
    needs, real = [[2**50]], update._least_needed
    with mock.patch.object(update, "_least_needed", lambda *args: needs.pop() if needs else real(*args)):
        trainer.train()
    assert trainer.state.log_history[0]["autobatch/recoveries"] == 1
    trainer.optimizer.optimizer.register_step_pre_hook(mock.Mock(side_effect=oom()))
    with pytest.raises(autobatch.UpdateInterruptedError):
        trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "steps", "share"), [(2, 16, 3.0), (32, 1, 0.4)])
def test_the_search_keeps_the_product_and_the_updates(batch_size, steps, share):
    def make():
        return causal(per_device_train_batch_size=batch_size, gradient_accumulation_steps=steps)

    plain = run(make)
    found = run(make, room=plain.wanted * share, find_batch_size=True)
    size, accumulated = found.handle.batch_size, found.trainer.args.gradient_accumulation_steps
    assert (size * accumulated, 2 < size < 32, found.handle.stats.recoveries) == (32, True, 0), found.handle.report
    assert_within_rounding(found.moved, plain.moved, 1e-4)
    assert history(found.trainer) == [pytest.approx(each, rel=1e-4) for each in history(plain.trainer)]


@pytest.mark.slow
def test_resuming_keeps_the_size_and_the_place_in_the_data():
    with tempfile.TemporaryDirectory() as folder:
        options = {"output_dir": folder, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
        whole = run(lambda: causal(**options), room=2**32, find_batch_size=True, max_batch_size=4)
        checkpoint = f"{folder}/checkpoint-1"
        stored = json.loads(Path(checkpoint, "autobatch.json").read_text())
        assert stored.keys() == json.loads((ROOT / "tests/stored/trainer-1.json").read_text()).keys()
        Path(checkpoint, "autobatch.json").write_text((ROOT / "tests/stored/trainer-1.json").read_text())
        resumed = run(lambda: causal(**options), lambda t: t.train(checkpoint), room=2**32, find_batch_size=True)
    assert (resumed.handle.batch_size, resumed.handle.report, stored["accumulation_steps"]) == (4, None, 4)
    assert_identical(weights(resumed.trainer.model), weights(whole.trainer.model))


@pytest.mark.slow
def test_evaluation_and_prediction():
    def make():
        return causal(per_device_eval_batch_size=16)

    plain = run(make, lambda trainer: trainer.evaluate())
    guarded = run(make, lambda trainer: trainer.evaluate(), room=plain.wanted / 2)
    assert guarded.refused
    assert guarded.result["eval_loss"] == pytest.approx(plain.result["eval_loss"], rel=1e-5)
    assert "inexact" not in " ".join(guarded.log).lower()
    data = runs.tokenized(128)
    plain = run(make, lambda trainer: trainer.predict(data))
    guarded = run(make, lambda trainer: trainer.predict(data), room=plain.wanted / 5)
    numpy.testing.assert_allclose(guarded.result.predictions, plain.result.predictions, atol=1e-5)
    assert guarded.result.metrics["test_loss"] == pytest.approx(plain.result.metrics["test_loss"], rel=1e-5)


@pytest.mark.slow
def test_predict_with_generate():
    def make():
        return seq2seq(predict_with_generate=True, per_device_eval_batch_size=32, generation_max_length=6)

    plain = run(make, lambda trainer: trainer.predict(trainer.eval_dataset))
    guarded = run(make, lambda trainer: trainer.predict(trainer.eval_dataset), room=plain.wanted / 2)
    assert guarded.refused
    assert "inexact" not in " ".join(guarded.log).lower(), guarded.log
    numpy.testing.assert_array_equal(guarded.result.predictions, plain.result.predictions)
    assert guarded.result.metrics["test_loss"] == pytest.approx(plain.result.metrics["test_loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.spoils_workers
def test_ddp_with_one_rank_failing_alone():
    results = []
    for options in (None, {}, {"find_batch_size": True}):
        transformers.set_seed(0)
        trainer = causal(per_device_train_batch_size=8, gradient_accumulation_steps=2, ddp_backend="gloo")
        handle = None if options is None else attach(trainer, **options)
        with inject_oom(trainer.model.lm_head if handle and dist.get_rank() else torch.nn.Identity(), above=5):
            trainer.train()
        assert handle is None or (handle.batch_size == 4 if options else handle.stats.recoveries)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        results.append((weights(trainer.model), trainer.state.log_history[0]["loss"]))
    for result in results[1:]:
        assert_within_rounding(result[0], results[0][0])
        assert result[1] == pytest.approx(results[0][1], rel=1e-4)


@pytest.mark.slow
def test_refusals():
    with pytest.raises(autobatch.InvalidArgumentError, match="auto_find_batch_size"):
        attach(causal(auto_find_batch_size=True))
    with pytest.raises(autobatch.InvalidArgumentError, match=r"transformers\.Trainer"):
        attach(runs.llama())
    trainer = causal()
    with (
        mock.patch.object(trainer, "is_deepspeed_enabled", True),
        pytest.raises(autobatch.UnsupportedError, match="DeepSpeed"),
    ):
        attach(trainer)
    with mock.patch.dict(vars(trainer)), pytest.raises(autobatch.UnsupportedError, match="_train_batch_size"):
        attach(vars(trainer).pop("_train_batch_size") and trainer)
    with pytest.raises(autobatch.InvalidArgumentError, match="find_batch_size=True"):
        attach(trainer, max_batch_size=4)
    attach(trainer)
    with pytest.raises(autobatch.InvalidArgumentError, match="attached already"):
        attach(trainer)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.spoils_workers
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_subclass", [False, True])
def test_fsdp_with_one_rank_failing_alone(version, is_subclass):
    """Accelerate has FSDP only for accelerators."""
    os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    config = {"version": version, "fsdp_version": version, "sync_module_states": False}
    trainer = causal(
        OwnStep if is_subclass else transformers.Trainer,
        use_cpu=False,
        fsdp="full_shard auto_wrap",
        fsdp_config=config,
        average_tokens_across_devices=False,
    )
    handle = attach(trainer, weight="sum", find_batch_size=True)

    def fail(_, args):
        if dist.get_rank() and len(args[0]) > (8 if trainer.state.global_step == 0 else 4):
            raise oom()

    trainer.model.lm_head.register_forward_pre_hook(fail)
    with logged() as log:
        trainer.train()
    assert WrappedModel(trainer.model_wrapped).is_sharded
    assert not [line for line in log if "no copy" in line]
    assert (handle.batch_size, trainer.state.global_step, handle.stats.recoveries > 0) == (8, 2, True)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate launch"])
def test_from_a_launcher(launcher):
    """Accelerate starts several processes only with `--multi_gpu`. With no GPU, they use gloo."""
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    prefix = torchrun(2) if launcher == "torchrun" else [*accelerate, f"--main_process_port={free_port()}"]
    finished = run_to_the_end([*prefix, "-m", __name__], timeout=250)
    assert finished.stdout.count("rank passed") == 2, finished.stderr


if __name__ == "__main__":
    test_ddp_with_one_rank_failing_alone()
    print("rank passed")
