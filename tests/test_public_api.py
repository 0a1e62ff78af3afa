"""What a release promises. Entries may be added here, but never changed or removed."""

import inspect

import pytest
from torch import nn

import autobatch
import autobatch.lightning
import autobatch.pytorch_lightning
import autobatch.testing
import autobatch.transformers
from autobatch.data.buckets import BudgetSampler
from autobatch.integrations.transformers.attachment import Attachment
from autobatch.report import Advice, Breakdown, Trial

SEARCH = (
    "(model, loader, *, step=None, loss_fn=None, optimizer=None, mode='train', memory_limit=None, headroom=0.05, "
    "start=None, min_batch_size=1, max_batch_size=None, multiple_of=1, objective='largest', timing_seconds=30, "
    "lengths=None, scan_seconds=10, try_remedies=False, cache=None, progress=None, local=False, accumulation_steps=1, "
    "effective_batch_size=None)"
)
GUARD = "min_micro_batch_size=1, split=None, on_unfit='raise', memory_limit=None, exact=False, "
GUARD += "micro_batch_size=None, multiple_of=1"
CALLBACK = (
    "(*, keep_batch_size=False, batch_size=None, batch_arg_name='batch_size', weight=None, split=None, "
    "min_micro_batch_size=1, on_unfit='raise', lengths=None, exact=False, micro_batch_size=None, "
    "effective_batch_size=None, memory_limit=None, headroom=0.05, start=None, min_batch_size=1, max_batch_size=None, "
    "multiple_of=1, objective='largest', timing_seconds=30, scan_seconds=10, try_remedies=False, cache=None, "
    "progress=None, **unknown)"
)
SIGNATURES = {
    autobatch: {
        "budget_sampler": "(model, loader, *, lengths=None, shuffle=True, seed=0, headroom=0.1, **search)",
        "checkpoint_activations": "(model, blocks=None)",
        "custom_step": f"(model, *optimizers, {GUARD})",
        "estimate": "(build, batch, *, memory_limit, step=None, loss_fn=None, "
        "optimizer=<class 'torch.optim.adamw.AdamW'>, "
        "world_size=1, sharded=False, mode='train', headroom=0.05, min_batch_size=1, max_batch_size=None, "
        "multiple_of=1, accumulation_steps=1)",
        "explain": "(model, error)",
        "find_batch_size": SEARCH,
        "infer_step": f"(model, *, {GUARD}, weight=None, join=None, pad_value=None)",
        "is_oom": "(error)",
        "offload_activations": "()",
        "register_oom_pattern": "(pattern)",
        "reshard_and_cleanup": "(model, optimizer=None)",
        "resize_loader": "(loader, batch_size)",
        "train_step": f"(model, optimizer=None, *, scaler=None, clip_grad_norm=None, weight=None, {GUARD})",
        "tune": SEARCH,
    },
    autobatch.testing: {
        "Fault": "(fired=0)",
        "inject_oom": "(module, *, phase='forward', above=None, after=0, times=None)",
        "memory_limit": "(limit)",
    },
    autobatch.transformers: {
        "attach": "(trainer, *, find_batch_size=False, exact=False, weight=None, micro_batch_size=None, "
        "min_micro_batch_size=1, multiple_of=1, memory_limit=None, effective_batch_size=None, headroom=0.05, "
        "min_batch_size=1, max_batch_size=None, objective='largest', timing_seconds=30, lengths=None, "
        "scan_seconds=10, cache=None, progress=None)"
    },
    autobatch.lightning: {"AutoBatch": CALLBACK},
    autobatch.pytorch_lightning: {"AutoBatch": CALLBACK},
}
ERRORS = {
    "AutobatchError": (Exception,),
    "InvalidArgumentError": (ValueError, TypeError),
    "NothingFitsError": (RuntimeError,),
    "RankFailedError": (RuntimeError,),
    "UnsupportedError": (RuntimeError,),
    "UpdateInterruptedError": (RuntimeError,),
}


def unannotated(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


@pytest.mark.parametrize("module", SIGNATURES, ids=lambda module: module.__name__)
def test_names_and_signatures(module):
    others = {"Report", *ERRORS} if module is autobatch else set()
    assert others <= set(module.__all__)
    assert {name: unannotated(getattr(module, name)) for name in set(module.__all__) - others} == SIGNATURES[module]


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    assert all(issubclass(getattr(autobatch, name), base) for base in (autobatch.AutobatchError, *ERRORS[name]))


def test_attributes_of_results():
    step = autobatch.infer_step(nn.Identity())(lambda batch: batch)
    expected = [
        (autobatch.Report, "batch_size limited_by trials limit_bytes total_bytes missing_bytes headroom device"),
        (autobatch.Report, "tightest_rank breakdown activations_by_module samples_per_second remedies advice notes"),
        (autobatch.Report, "largest_passed peak_bytes forecast plot accumulation_steps is_estimate"),
        (Attachment, "batch_size report stats detach"),
        (Trial, "batch_size fits peak_bytes seconds is_probe error"),
        (Breakdown, "parameters_bytes gradients_bytes optimizer_bytes activations_bytes gathered_bytes"),
        (Breakdown, "unused_reserved_bytes other_bytes other_processes_bytes"),
        (Advice, "kind text code"),
        (step, "micro_batch_size strategy stats state_dict load_state_dict"),
        (type(step.stats), "steps split_steps recoveries skipped inexact_steps"),
        (autobatch.lightning.AutoBatch, "batch_size report"),
        (BudgetSampler({0: 1}, {1: 1}), "set_epoch rows_by_length"),
        (autobatch.checkpoint_activations(nn.Identity(), [nn.Identity()]), "remove"),
    ]
    for owner, names in expected:
        assert set(names.split()) <= {*dir(owner), *getattr(owner, "model_fields", ())}
