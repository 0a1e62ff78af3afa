"""Advice on making more fit. Each rule speaks only where the figures show its cause."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass

import torch

from autobatch.distributed.model import WrappedModel, unwrapped
from autobatch.report import Advice, Breakdown
from autobatch.strategies.checkpoint import blocks_of
from autobatch.units import format_bytes

_WORTH_SAYING = 0.1  # of the limit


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


def advise(evidence: Evidence) -> list[Advice]:
    rules = (_lone_unit, _idle_gradients, _shared_device, _other_process, _unsharded_activations, _fragmentation)
    # Ranks that share a GPU are worth a word even when memory was not the limit.
    return list(filter(None, (rule(evidence) for rule in (rules if evidence.is_short else [_shared_device]))))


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
        code="export PYTORCH_ALLOC_CONF=expandable_segments:True",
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
