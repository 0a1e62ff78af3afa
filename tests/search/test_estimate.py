"""`estimate` and its command."""

import copy
import json
import random
import signal
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import autobatch
from autobatch.__main__ import main
from autobatch.search.estimate import CONTEXT_BYTES
from tests.checks import assert_identical, gradients
from tests.rigs import card, referee
from tests.rigs.pool import ROOT

GiB = 2**30


def blocks(width=4096, count=8):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)))


def estimate(build=blocks, **options):
    options = {"memory_limit": "8GiB", "step": lambda model, batch: model(batch.cuda()).square().mean(), **options}
    return autobatch.estimate(build, torch.ones(2, 64, 4096), **options)


@pytest.mark.referee
def test_the_parts_are_right_and_nothing_is_allocated_or_changed():
    before, reports = (random.getstate(), torch.get_rng_state().tolist(), torch.autocast.__init__), []
    assert referee.peak_of(lambda: reports.append(estimate())) - referee.live() < 16 * 2**20
    assert (random.getstate(), torch.get_rng_state().tolist(), torch.autocast.__init__) == before
    (report,), weights = reports, 8 * 4097 * 4096 * 4
    assert report.breakdown.parameters_bytes == weights
    assert report.breakdown.optimizer_bytes == pytest.approx(2 * weights, abs=100)
    assert (report.is_estimate, report.trials, report.forecast("8GiB")) == (True, [], report.batch_size)
    assert "nothing was run" in str(report)
    assert autobatch.Report.model_validate_json(report.model_dump_json()) == report


def with_a_new_head(model):
    model.requires_grad_(False).append(nn.Linear(4096, 8))
    nn.init.zeros_(model[0].weight)
    return model


@pytest.mark.parametrize("options", [{}, {"world_size": 2, "sharded": True}, {"mode": "eval"}])
@pytest.mark.parametrize(
    "use",
    [lambda m: m, copy.deepcopy, lambda m: m.bfloat16().float().cuda(), lambda m: nn.Sequential(m), with_a_new_head],
)
def test_a_model_that_exists_already_is_left_as_it_was(use, options):
    def narrow():
        return nn.Sequential(nn.Linear(4096, 64), nn.BatchNorm1d(64), nn.Linear(64, 4096))

    model, batch = narrow(), torch.randn(2, 64, 4096)
    model(batch).square().mean().backward()
    twin, parameters = copy.deepcopy(model), list(model.parameters())
    held = [parameter.grad.clone() for parameter in parameters]
    assert estimate(lambda: use(model), **options) == estimate(lambda: use(narrow()), **options)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_identical([model.state_dict(), gradients(model)], [twin.state_dict(), held])
    assert (type(model), model.training, {each.requires_grad for each in parameters}) == (nn.Sequential, True, {True})
    assert torch.equal(model(batch), twin(batch))


def test_a_signals_handler_sees_the_real_weights():
    def step(model, batch):
        signal.raise_signal(signal.SIGUSR1)
        return model(batch).mean()

    model, seen = nn.Linear(4096, 8), set()
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.add(type(model.weight)))
    try:
        estimate(lambda: model, step=step)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == {nn.Parameter}


def test_a_teacher_and_a_modules_own_tensors_are_counted():
    def with_a_queue():
        (model := blocks(count=1)).queue = torch.zeros(2**24).cuda()
        return model

    teacher = blocks(count=1)
    reports = [
        estimate(build, step=step, max_batch_size=4)
        for build, step in (
            (partial(blocks, count=1), lambda model, x: (model(x) - model(x)).mean()),
            (with_a_queue, lambda model, x: (model(x) - model(x)).mean()),
            (partial(blocks, count=1), lambda model, x: (model(x) - teacher(x)).mean()),
        )
    ]
    assert all(each.peak_bytes >= reports[0].peak_bytes + 2**26 for each in reports[1:])
    assert gradients(teacher) == [None, None]


def test_a_step_that_runs_its_own_backward_pass_still_needs_the_optimizers_state():
    report = estimate(step=lambda model, batch: model(batch).square().mean().backward())
    assert report.breakdown.optimizer_bytes == estimate().breakdown.optimizer_bytes > 0


def test_ranks_checkpointing_and_precision_move_the_size():
    def checkpointed():
        autobatch.checkpoint_activations(model := nn.Sequential(*(blocks(count=2) for _ in range(4))))
        return model

    def under_autocast(model, batch):
        with torch.autocast("cuda"):
            return model(batch.to("cuda")).square().mean()

    alone, ddp, fsdp = (estimate(**each) for each in ({}, {"world_size": 8}, {"world_size": 8, "sharded": True}))
    assert ddp.batch_size < alone.batch_size < fsdp.batch_size
    assert (fsdp.breakdown.parameters_bytes * 8, dist.is_initialized()) == (alone.breakdown.parameters_bytes, False)
    assert min(estimate(checkpointed).batch_size, estimate(step=under_autocast).batch_size) > 1.1 * alone.batch_size
    assert estimate(mode="eval").batch_size > 3 * alone.batch_size


def test_attention_keeps_no_matrix_of_scores():
    def attend(model, batch):
        heads = model(batch).view(len(batch), -1, 1, 8).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).mean()

    report = estimate(lambda: nn.Linear(4096, 4096), step=attend)
    assert report.batch_size > 100  # one matrix of 32,768 tokens would take 4 GiB


def attention(key_width, value_width, backend=None):
    def attend(model, batch):
        heads = model(batch).unflatten(-1, (8, -1)).transpose(1, 2)
        keys, values = (heads[..., :width].contiguous() for width in (key_width, value_width))
        with sdpa_kernel(backend) if backend else nullcontext():
            return F.scaled_dot_product_attention(keys, keys, values)

    return attend


def in_chunks(model, batch):
    return torch.stack([model(chunk).repeat(1, 20).exp().sum() for chunk in batch.flatten(0, 1).split(700)])


# For each: the model, what is computed with it, and whether that is under autocast.
KERNELS = {
    "encoder layer": (partial(nn.TransformerEncoderLayer, 512, 8, batch_first=True), nn.Module.__call__, True),
    "attention weights": (partial(nn.MultiheadAttention, 512, 8, batch_first=True), lambda m, x: m(x, x, x)[0], True),
    "narrower values": (partial(nn.Linear, 512, 768), attention(96, 64), True),
    "unaligned heads": (partial(nn.Linear, 512, 512), attention(50, 50), False),
    "chosen backend": (partial(nn.Linear, 512, 512), attention(64, 64, SDPBackend.MATH), True),
    "loop over chunks": (partial(nn.Linear, 512, 512), in_chunks, False),
}


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("name", KERNELS)
def test_the_peak_is_that_of_the_kernels_which_cuda_chooses(name):
    build, forward, is_mixed = KERNELS[name]

    def step(model, batch):
        with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
            return forward(model, batch).float().square().mean()

    report = autobatch.estimate(build, torch.zeros(2, 1024, 512), step=step, memory_limit="3GiB")
    card.fresh()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(build().cuda(), torch.zeros(report.batch_size, 1024, 512, device="cuda")).backward()
    estimated = report.peak_bytes - report.breakdown.unused_reserved_bytes
    share = estimated / (torch.cuda.max_memory_allocated() - before)
    assert 0.9 < share < 1.15, share


def test_a_recurrent_layers_gates_are_counted():
    build, batch = partial(nn.LSTM, 256, 256, batch_first=True), torch.zeros(2, 16, 256)
    report = autobatch.estimate(build, batch, memory_limit="4GiB", step=lambda model, x: model(x)[0].mean())
    assert report.breakdown.activations_bytes / report.batch_size > 6 * batch[0].nbytes
    assert torch.backends.mkldnn.enabled


def test_a_step_that_loops_over_rows_is_traced_at_growing_sizes():
    def looping(model, batch):
        return sum(model(row).exp().mean() for row in batch)

    report = autobatch.estimate(partial(nn.Linear, 8, 1024), torch.ones(2, 2**14, 8), step=looping, memory_limit="2GiB")
    assert report.breakdown.activations_bytes / report.batch_size == pytest.approx(2**14 * 1024 * 4, rel=0.02)
    assert 0.85 < report.peak_bytes / (2 * GiB - CONTEXT_BYTES) < 0.95


def test_a_tensor_for_each_pair_of_rows_is_seen_to_grow_faster():
    def step(model, batch):
        return (model(batch) @ model(batch).T).sum()

    report = autobatch.estimate(lambda: torch.nn.Linear(4, 4), torch.ones(2, 4), step=step, memory_limit="16GiB")
    assert 0.2 < 4 * report.batch_size**2 / 2**34 < 1


def test_when_nothing_fits():
    with pytest.raises(autobatch.NothingFitsError, match=r"(?s)would fit.*FSDP saves") as raised:
        estimate(memory_limit="2GiB")
    report = raised.value.report
    assert (report.is_estimate, report.forecast(int(2 * GiB + 1.1 * report.missing_bytes)) > 0) == (True, True)


@pytest.mark.parametrize("use", [lambda x: x * x.mean().item(), lambda x: x[x > 0]])
def test_a_step_that_needs_values_is_refused_with_its_line(use):
    with pytest.raises(autobatch.UnsupportedError, match=r"test_estimate\.py, line \d+"):
        estimate(step=lambda model, batch: use(model(batch)).mean())


@pytest.mark.parametrize(
    "options",
    [
        {"memory_limit": 0.8},
        {"world_size": 0},
        {"build": nn.Linear(1, 1)},
        {"build": lambda: nn.Linear(1, 1, device="meta")},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(autobatch.InvalidArgumentError, match=next(iter(options))):
        estimate(**options)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.whole_card
@pytest.mark.spoils_workers
def test_it_agrees_with_a_gpus_allocator():
    from benchmarks.estimate import compare

    for name, ranks in (("gpt2", 1), ("llama", 8)):
        row = compare(name, ranks)
        assert (row["peak / true"], row["size / true"]) == (pytest.approx(1, abs=0.05), pytest.approx(1, abs=0.1)), row


@pytest.fixture
def folder(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 2, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    return tmp_path


@pytest.mark.slow
def test_the_command(folder, capsys):
    assert main(["estimate", str(folder), "--memory", "4GiB", "--sequence-length", "64"]) == 1
    output = capsys.readouterr().out
    assert all(each in output for each in ("nothing fits", "with checkpointing", "80 GiB", "With --gpus"))
    assert (
        main(["estimate", str(folder / "config.json"), "--lora", "--checkpointing", "--dtype", "mixed", "--json"]) == 0
    )
    report = autobatch.Report.model_validate_json(capsys.readouterr().out)
    assert 0 < report.breakdown.optimizer_bytes < report.breakdown.parameters_bytes / 50


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--memory", "80"], ["--sequence-length", "9999"], ["./no/such/folder"]])
def test_a_mistake_gets_one_line(arguments, folder, capsys):
    assert main(["estimate", *[str(folder)] * (len(arguments) - 1), *arguments]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "status", "text"),
    [
        ({"model_type": "roberta", "max_position_embeddings": 514}, 0, "(RobertaForMaskedLM): 512 tokens"),
        ({"model_type": "whisper"}, 2, "no language model"),
        ({"model_type": "t5", "num_layers": 1, "pad_token_id": None}, 2, "Traceback"),
    ],
)
def test_the_command_on_other_kinds_of_model(config, status, text, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 1, **config}))
    assert main(["estimate", str(tmp_path)]) == status
    assert text in "".join(capsys.readouterr())


@pytest.mark.slow
def test_the_command_on_a_mixture_of_experts_in_each_precision(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", "num_hidden_layers": 1}))
    sizes = []
    for dtype in ("bfloat16", "float16", "float32"):
        assert main(["estimate", str(tmp_path), "--dtype", dtype, "--json"]) == 0
        sizes.append(json.loads(capsys.readouterr().out)["batch_size"])
    assert sizes[0] == sizes[1] > 1.3 * sizes[2]


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["gpt2", "--gpus", "two"], 2)])
def test_help_and_wrong_flags_do_not_import_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "autobatch", "estimate", *arguments]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, check=False)
    assert (finished.returncode, "torch" in finished.stderr) == (status, False)
    assert len([line for line in finished.stderr.splitlines() if not line.startswith("import time")]) == bool(status)
