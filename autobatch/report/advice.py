"""Advice on making more fit. Each rule speaks only where the figures show its cause."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from autobatch.distributed.model import WrappedModel, unwrapped
from autobatch.memory.storages import local_bytes
from autobatch.report import Advice, Breakdown
from autobatch.strategies.checkpoint import blocks_of, is_checkpointed
from autobatch.units import format_bytes

_WORTH_SAYING = 0.1  # of the limit
_MORE_MEMORY = Advice(
    kind="more_memory",
    text="Raise memory_limit, lower min_batch_size or headroom, or make the model or its samples smaller.",
    code="model.to(torch.bfloat16)  # halves a model that is in float32",
)


@dataclass(frozen=True)
class Evidence:
    """The figures that advice is based on."""

    model: WrappedModel
    breakdown: Breakdown
    limit_bytes: int
    total_bytes: int | None
    # Of an FSDP unit that holds nearly the whole model.
    lone_unit_bytes: int = 0
    # Of gradients that no optimizer uses.
    idle_gradient_bytes: int = 0
    ranks_on_device: int = 1
    may_defragment: bool = False
    is_short: bool = True  # whether memory was what limited the size
    fits: bool = True  # whether any size does


def advise(evidence: Evidence) -> list[Advice]:
    rules = (_lone_unit, _idle_gradients, _shared_device, _other_process, _unsharded_activations, _fragmentation)
    # Ranks that share a GPU are worth a word even when memory was not the limit.
    advice = list(filter(None, (rule(evidence) for rule in (rules if evidence.is_short else [_shared_device]))))
    if evidence.fits or not evidence.is_short:
        return advice
    return [*advice, *_savings(evidence, {each.kind for each in advice})] or [_MORE_MEMORY]


def _savings(evidence: Evidence, given: set[str]) -> Iterator[Advice]:
    """For when nothing fits: what is not in use yet and would free a fair part of the memory."""
    parts, model = evidence.breakdown, evidence.model
    state, parameters = parts.gradients_bytes + parts.optimizer_bytes, model.parameters()
    trained = sum(each.numel() for each in parameters if each.requires_grad)
    is_full_training = trained > sum(each.numel() for each in parameters) / 2
    has_moments = parts.optimizer_bytes > 1.5 * local_bytes(each for each in parameters if each.requires_grad)
    may_checkpoint = blocks_of(model.module) and not is_checkpointed(model.module) and parts.gradients_bytes
    for kind, is_open, saved, text, code in (
        (
            "lora",
            is_full_training,
            state,
            "LoRA, or freezing most layers, saves nearly {}.",
            "peft.get_peft_model(model, peft.LoraConfig())",
        ),
        (
            "shard",
            not model.is_sharded and parts.gradients_bytes,
            (parts.parameters_bytes + state) // 2,
            "FSDP saves {} on each of two GPUs, and more with more.",
            "fully_shard(block)  # for each block, then for the model",
        ),
        (
            "more_ranks",
            model.is_sharded,
            (parts.parameters_bytes + state) // 2,
            "Twice as many GPUs save {} on each.",
            "torchrun --nproc-per-node ...",
        ),
        (
            "lighter_optimizer",
            has_moments,
            parts.optimizer_bytes,
            "An optimizer that keeps less state saves up to {}.",
            "torch.optim.Adafactor(model.parameters())",
        ),
        (
            "offload_optimizer",
            model.device.type != "cpu" or evidence.total_bytes is None,
            parts.optimizer_bytes,
            "Keeping the optimizer's state in host memory saves {}.",
            "fully_shard(block, offload_policy=CPUOffloadPolicy())",
        ),
        (
            "checkpoint",
            may_checkpoint and "unsharded_activations" not in given,
            parts.activations_bytes,
            "Recomputing activations saves most of {}.",
            "autobatch.checkpoint_activations(model)",
        ),
        (
            "shorter_samples",
            True,
            parts.activations_bytes // 2,
            "Samples of half the size save about {}.",
            "tokenizer(texts, truncation=True, max_length=...)  # or smaller images",
        ),
    ):
        if is_open and saved >= _WORTH_SAYING * evidence.limit_bytes:
            yield Advice(kind=kind, text=text.format(format_bytes(saved)), code=code)


def _lone_unit(evidence: Evidence) -> Advice | None:
    if evidence.lone_unit_bytes < _WORTH_SAYING * evidence.limit_bytes:
        return None
    kinds = Counter(type(unwrapped(block)).__name__ for block in blocks_of(evidence.model.module))
    block = kinds.most_common(1)[0][0] if kinds else "Block"
    is_fsdp2 = any(type(wrapper).__name__ == "Fsdp2" for wrapper in evidence.model.wrappers)
    return Advice(
        kind="one_fsdp_unit",
        text=f"FSDP holds the whole model as one unit of {format_bytes(evidence.lone_unit_bytes)}. Every rank gathers "
        "all of it at once, and all of its gradient, however many ranks there are. Make each block a unit.",
        code=f"for m in model.modules(): isinstance(m, {block}) and fully_shard(m)  # before fully_shard(model)"
        if is_fsdp2
        else f"FSDP(model, auto_wrap_policy=ModuleWrapPolicy([{block}]))",
    )


def _idle_gradients(evidence: Evidence) -> Advice | None:
    if evidence.idle_gradient_bytes < 0.01 * evidence.limit_bytes:
        return None
    return Advice(
        kind="idle_gradients",
        text=f"Weights that nothing updates get {format_bytes(evidence.idle_gradient_bytes)} of gradients. Freezing "
        "them saves that, and the activations kept to compute them.",
        code="model.requires_grad_(False)  # or only the part that is not trained",
    )


def _shared_device(evidence: Evidence) -> Advice | None:
    if evidence.ranks_on_device < 2:
        return None
    return Advice(
        kind="shared_device",
        text=f"{evidence.ranks_on_device} ranks sit on this one GPU and share its "
        f"{format_bytes(evidence.total_bytes)}. Give each its own, and start no more ranks than there are GPUs.",
        code='torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
    )


def _other_process(evidence: Evidence) -> Advice | None:
    others, total = evidence.breakdown.other_processes_bytes, evidence.total_bytes
    if total is None or others < 0.4 * total or evidence.ranks_on_device > 1:
        return None
    return Advice(
        kind="other_process",
        text=f"Other processes hold {format_bytes(others)} of this GPU's {format_bytes(total)}. Stop them, or choose "
        "another GPU with CUDA_VISIBLE_DEVICES.",
        code="nvidia-smi --query-compute-apps=pid,name,used_memory --format=csv",
    )


def _unsharded_activations(evidence: Evidence) -> Advice | None:
    parts = evidence.breakdown
    sharded = parts.parameters_bytes + parts.gradients_bytes + parts.optimizer_bytes
    if not evidence.model.is_sharded or parts.activations_bytes < max(3 * sharded, 0.5 * evidence.limit_bytes):
        return None
    if is_checkpointed(evidence.model.module):
        return None
    return Advice(
        kind="unsharded_activations",
        text=f"Activations take {format_bytes(parts.activations_bytes)}, and FSDP does not shard them. More GPUs would "
        f"free at most {format_bytes(sharded)} on each. Recompute the activations instead.",
        code="autobatch.checkpoint_activations(model)",
    )


def _fragmentation(evidence: Evidence) -> Advice | None:
    unused = evidence.breakdown.unused_reserved_bytes
    if not evidence.may_defragment or unused < _WORTH_SAYING * evidence.limit_bytes:
        return None
    return Advice(
        kind="fragmentation",
        text=f"{format_bytes(unused)} is reserved but in blocks too small to use. Expandable segments avoid that. So, "
        "mostly, does one torch.cuda.empty_cache() just before the first optimizer.step(), which train_step makes.",
        code="export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    )


def ranks_on_this_gpu() -> int:
    """As far as the launcher's variables tell, with no communication."""
    local_ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if not torch.cuda.is_initialized():
        return 1
    if gpus > 1 and torch.cuda.current_device() == 0 and int(os.environ.get("LOCAL_RANK", 0)) % gpus:
        return local_ranks  # set_device was never called
    is_assigned = gpus == 1 and "CUDA_VISIBLE_DEVICES" in os.environ  # perhaps another one for each rank
    return 1 if is_assigned else -(-local_ranks // gpus)
