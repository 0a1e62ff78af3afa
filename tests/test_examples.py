"""Each example runs as its docstring says, and shows what it promises."""

import os
import re
import sys

import pytest

from tests.rigs.pool import ROOT, launcher, run_to_the_end, torchrun


def output_of(example, prefix=(sys.executable,), **variables):
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return run_to_the_end([*prefix, ROOT / "examples" / example], timeout=280, PYTHONPATH=paths, **variables).stdout


@pytest.mark.slow
@pytest.mark.parametrize("example", ["digits.py", "lightning_digits.py"])
def test_a_size_is_found_and_the_digits_are_learnt(example):
    output = output_of(example)
    assert "limited by memory_limit" in output
    assert int(re.findall(r"accuracy (\d+)%", output)[-1]) > 80


def test_survive():
    output = output_of("survive.py")
    assert "steps=20, split_steps=1" in output
    assert float(output.split()[-1]) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("example", ["fsdp2.py", "bart_accelerate.py"])
def test_both_ranks_recover(example):
    assert output_of(example, torchrun(2)).count("recoveries=1") == 2


def need_distilgpt2():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the pretrained model cannot be fetched: {error}")


@pytest.mark.slow
def test_contrastive():
    output = output_of("contrastive.py")
    assert output.count("by chunk") == 5
    assert float(output.split()[-1]) < 1e-5


@pytest.mark.slow
def test_generate():
    need_distilgpt2()
    assert output_of("generate.py").endswith("By accumulate, 3 at a time. Same as one batch: True\n")


@pytest.mark.slow
def test_distilgpt2():
    need_distilgpt2()
    output = output_of("distilgpt2.py")
    assert re.match(r"Batch size [1-9]", output)
    assert output.count("tokens, loss") == 3


@pytest.mark.slow
def test_trainer_lora():
    need_distilgpt2()
    assert re.search(r"steps=3, split_steps=3, .*inexact_steps=0", output_of("trainer_lora.py"))


@pytest.mark.slow
def test_the_attack_runs_4096_rows_in_40_gib():
    output = output_of("attack.py", [*launcher("cuda"), sys.executable], DRY_GPU_MIB="40960")
    assert "requires_grad_(False)" in output
    assert float(re.search(r"4096 rows take ([\d.]+) GiB", output)[1]) <= 40
