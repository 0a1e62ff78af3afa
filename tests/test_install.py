"""The package as users get it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.rigs.pool import ROOT

PROGRAM = """
import logging, os, pathlib, random, sys, threading, warnings
import torch

def state():
    root = logging.getLogger()
    settings = dict(os.environ), warnings.filters[:], root.level, root.handlers[:], sys.excepthook
    return settings, threading.enumerate(), random.getstate(), torch.get_rng_state().tolist()

before = state()
import autobatch, autobatch.testing, autobatch.transformers
from autobatch import *
assert state() == before
assert not logging.getLogger("autobatch").handlers and not torch.cuda.is_initialized()
assert not {"lightning", "pytorch_lightning", "matplotlib", "transformers", "torch._dynamo"} & set(sys.modules)
folder = pathlib.Path(autobatch.__file__).parent
print(folder, (folder / "py.typed").exists(), autobatch.find_batch_size(torch.nn.Linear(2, 2), [torch.ones(7, 2)]))
"""


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_installs_imports_without_side_effects_and_runs_outside_the_checkout(origin, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "autobatch", source / "autobatch")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    if origin == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("torch_autobatch-*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            run("git", *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement)
    output = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert output.split() == [str(site / "autobatch"), "True", "7"]
