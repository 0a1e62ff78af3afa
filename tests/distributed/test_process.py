"""What the ranks' bookkeeping costs a job as a whole."""

import subprocess
import sys

import pytest

from tests.distributed.traffic import recovery_traffic
from tests.rigs.pool import ROOT, torchrun

ENDS_WITHOUT_CLEANING_UP = """
import threading, torch, torch.distributed as dist, autobatch
from autobatch.testing import inject_oom

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
step = autobatch.train_step(model)(lambda batch: model(batch).mean())
with inject_oom(model.module, times=1, after=dist.get_rank()):
    step(torch.ones(4, 2))
assert step.stats.recoveries and any(thread.name == "autobatch-abort" for thread in threading.enumerate())
print("finished")
"""


@pytest.mark.slow
def test_the_watcher_does_not_keep_a_process_from_exiting():
    command = [*torchrun(2), "--no-python", sys.executable, "-c", ENDS_WITHOUT_CLEANING_UP]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)
    assert (finished.returncode, finished.stdout.count("finished")) == (0, 2), finished.stderr


@pytest.mark.referee
def test_a_recoverys_store_traffic_is_linear_in_the_ranks():
    few, many = (recovery_traffic(ranks, collectives=20) for ranks in (12, 120))
    assert few["requests"] >= 12
    assert many["requests"] <= 11 * few["requests"]
    assert many["bytes"] <= 11 * few["bytes"]
