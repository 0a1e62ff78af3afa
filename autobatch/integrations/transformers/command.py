"""`autobatch estimate`: from a Hugging Face config to a printed report."""

from __future__ import annotations

import importlib
from argparse import Namespace
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from autobatch.errors import InvalidArgumentError, NothingFitsError
from autobatch.report import Report
from autobatch.search.estimate import estimate
from autobatch.strategies.remedies import checkpoint_activations
from autobatch.units import parse_memory_limit

_CARDS_GIB = (16, 24, 40, 48, 80, 141)
_USUAL_LENGTH, _MOST_GPUS = 2048, 1024
_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
}
_TASKS = ("Seq2SeqLM", "CausalLM", "MaskedLM", "ImageClassification")


def run_estimate(options: Namespace) -> int:
    parse_memory_limit(options.memory)
    job = _Job(options)
    report = job.report()
    if options.json:
        print(report.model_dump_json(indent=2))
        return int(not report.batch_size)
    print(f"{job}\n\n{report}\n")
    other = job.report(checkpointing=not options.checkpointing) if job.can_checkpoint else None
    plain, checkpointed = (other, report) if options.checkpointing else (report, other)
    print(f"{'Largest batch size':<22}" + "".join(f"{f'{size} GiB':>9}" for size in _CARDS_GIB))
    for label, each in (("without checkpointing", plain), ("with checkpointing", checkpointed)):
        if each is not None:
            print(f"{label:<22}" + "".join(f"{each.forecast(f'{size}GiB') or '-':>9}" for size in _CARDS_GIB))
    if not report.batch_size:
        print(f"\n{_what_would_fit(job, report, checkpointed)}")
    return int(not report.batch_size)


def _what_would_fit(job: _Job, report: Report, checkpointed: Report | None) -> str:
    if checkpointed is not None and checkpointed.batch_size:
        return f"With --checkpointing, a batch of {checkpointed.batch_size} fits."
    parts, flags = (checkpointed or report).breakdown, " --checkpointing" * (checkpointed is not None)
    shards = 1 if job.options.ddp else job.options.gpus
    state = (parts.parameters_bytes + parts.gradients_bytes + parts.optimizer_bytes) * shards
    gpus = max(2, 2 ** shards.bit_length(), 2 ** (state // (report.limit_bytes or 1)).bit_length())
    # More GPUs shrink only the weights and their state. If those are no longer what is too large, none will do.
    while gpus <= _MOST_GPUS:
        larger = job.report(gpus=gpus, ddp=False, checkpointing=checkpointed is not None)
        if larger.batch_size:
            return f"With --gpus {gpus}{flags}, a batch of {larger.batch_size} fits on each."
        if (larger.missing_bytes or 0) > 2 * state / gpus:
            break
        gpus *= 2
    return "No number of these GPUs is enough. Try a shorter --sequence-length, --lora, or GPUs with more memory."


class _Job:
    """A model's config, with the batch and the training that the flags describe."""

    def __init__(self, options: Namespace) -> None:
        self.options, self._transformers = options, _imported("transformers")
        self._transformers.logging.set_verbosity_error()
        try:
            self._config = config = self._transformers.AutoConfig.from_pretrained(options.model)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"No config could be read for {options.model!r}: {str(error).splitlines()[0]}"
            ) from None
        config.use_cache = config.get_text_config().use_cache = False
        classes = {task: getattr(self._transformers, f"AutoModelFor{task}") for task in _TASKS}
        tasks = [task for task, auto in classes.items() if type(config) in auto._model_mapping]
        if not tasks or (config.is_encoder_decoder and "Seq2SeqLM" not in tasks):  # as Whisper, whose decoder is one
            raise InvalidArgumentError(
                f"A {config.model_type} is no language model or image classifier. Call autobatch.estimate from Python."
            )
        is_encoder = "MaskedLM" in tasks and "Seq2SeqLM" not in tasks and not getattr(config, "is_decoder", False)
        self._task = "MaskedLM" if is_encoder else tasks[0]
        self._auto = classes[self._task]
        with torch.device("meta"):
            model = self._auto.from_config(config)
        self._name, self.can_checkpoint = type(model).__name__, bool(model.supports_gradient_checkpointing)
        most = _most_tokens(model)
        if most and (options.sequence_length or 0) > most:
            raise InvalidArgumentError(
                f"--sequence-length {options.sequence_length} is more than the {most} that this model takes."
            )
        self._length = options.sequence_length or min(_USUAL_LENGTH, most or 512)

    def __str__(self) -> str:
        options, sample = self.options, "images" if self._task == "ImageClassification" else f"{self._length} tokens"
        training = f"LoRA of rank {options.lora}" if options.lora else "all weights trained"
        return f"{options.model} ({self._name}): {sample}, {options.dtype}, {options.optimizer}, {training}"

    def report(self, **changes: Any) -> Report:
        options = Namespace(**vars(self.options) | changes)
        try:
            return estimate(
                partial(self._build, options),
                self._batch(),
                memory_limit=options.memory,
                step=self._step,
                optimizer=_OPTIMIZERS[options.optimizer],
                world_size=options.gpus,
                sharded=not options.ddp,
            )
        except NothingFitsError as error:
            return cast(Report, error.report)

    def _build(self, options: Namespace) -> nn.Module:
        model: nn.Module = self._auto.from_config(self._config, dtype=self._dtype)
        if options.lora:
            peft = _imported("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=options.lora, target_modules="all-linear"))
        if options.checkpointing:
            checkpoint_activations(model)
        return model

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32 if self.options.dtype == "mixed" else getattr(torch, self.options.dtype)

    def _batch(self) -> dict[str, torch.Tensor]:
        if self._task == "ImageClassification":
            side = getattr(self._config, "image_size", 224)
            images = torch.zeros(2, getattr(self._config, "num_channels", 3), side, side, dtype=self._dtype)
            return {"pixel_values": images, "labels": torch.zeros(2, dtype=torch.int64)}
        tokens = torch.full((2, self._length), 5)
        return {"input_ids": tokens, "labels": tokens}

    def _step(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> Any:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.options.dtype == "mixed"):
            return model(**batch).loss


def _most_tokens(model: Any) -> int | None:
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from just after the padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(module.num_embeddings - module.padding_idx - 1)
    most: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return most if most and most > 0 else None


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InvalidArgumentError(f"This needs the package {name}: pip install {name}") from None
