"""What the ranks' bookkeeping costs a job as a whole."""

import sys

import pytest

from tests.distributed.traffic import recovery_traffic
from tests.rigs.pool import run_to_the_end, torchrun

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

COUNTS_THREADS_LAST = """
import atexit, os, sys, time

def threads():
    return set(os.listdir("/proc/self/task"))

@atexit.register  # first, so that it runs last
def report():
    for _ in range(1000):  # a thread that has ended takes a moment to leave the list
        if len(ours & threads()) <= 1:  # the one that serves gloo's sockets
            return print("finished")
        time.sleep(0.01)

import torch, torch.distributed as dist, autobatch

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
model(torch.ones(4, 2)).mean().backward()
before = threads()
step = autobatch.train_step(model)(lambda batch: model(batch).mean())
step(torch.ones(4, 2))
ours = threads() - before
assert len(ours) >= 4  # the watcher, and gloo's three
if sys.argv[1] == "an error":
    try:
        step(torch.ones(4, 3))
    except RuntimeError as error:
        kept = error  # with its frames, as an uncaught one is
    assert "shapes" in str(kept)
"""


def assert_both_ranks_finish(program, *arguments):
    command = [*torchrun(2), "--no-python", sys.executable, "-c", program, *arguments]
    finished = run_to_the_end(command, timeout=120)
    assert finished.stdout.count("finished") == 2, finished.stderr


@pytest.mark.slow
def test_the_watcher_does_not_keep_a_process_from_exiting():
    assert_both_ranks_finish(ENDS_WITHOUT_CLEANING_UP)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("ending", ["a step", "an error"])
def test_the_side_groups_threads_end_before_python_does(ending):
    """One that was still freeing a tensor then would abort the process."""
    assert_both_ranks_finish(COUNTS_THREADS_LAST, ending)


@pytest.mark.referee
def test_a_recoverys_store_traffic_is_linear_in_the_ranks():
    few, many = (recovery_traffic(ranks, collectives=20) for ranks in (12, 120))
    assert few["requests"] >= 12
    assert many["requests"] <= 11 * few["requests"]
    assert many["bytes"] <= 11 * few["bytes"]
