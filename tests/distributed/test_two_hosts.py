"""A search and a recovery under `torchrun --nnodes 2`, in two network namespaces joined by a virtual cable."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.rigs.pool import ROOT

PROGRAM = """
import torch.distributed as dist
from tests.distributed import sweep, test_search

dist.init_process_group("gloo")
test_search.test_it_leaves_no_trace("fsdp2")
for name in ("ddp", "fsdp2"):
    assert sweep.sweep(name, sweep.sample(2, seed=name))
print("finished")
"""


def ip(arguments):
    return subprocess.run(["ip", *arguments.split()], capture_output=True, text=True, check=False)


@pytest.fixture
def hosts():
    names = [f"autobatch-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip"):
        pytest.skip("making network namespaces needs iproute2")
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for index, name in enumerate(names, start=1):
        commands += [f"-n {name} address add 10.0.0.{index}/24 dev cable"]
        commands += [f"-n {name} link set {device} up" for device in ("cable", "lo")]
    try:
        for command in commands:
            if (finished := ip(command)).returncode:
                pytest.skip(f"network namespaces may not be made here: {finished.stderr.strip()}")
        yield names
    finally:
        for name in names:
            for process in ip(f"netns pids {name}").stdout.split():
                subprocess.run(["kill", "-9", process], capture_output=True, check=False)
            ip(f"netns delete {name}")


@pytest.mark.slow
def test_a_search_and_recoveries_across_two_hosts(hosts):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "cable"}
    launch = [ROOT / "tests/rigs/with-referee", sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    program = ["--master-addr=10.0.0.1", "--no-python", sys.executable, "-c", PROGRAM]
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    nodes = [
        subprocess.Popen(["ip", "netns", "exec", name, *launch, f"--node-rank={rank}", *program], **options)
        for rank, name in enumerate(hosts)
    ]
    for node in nodes:
        output = node.communicate(timeout=200)[0]
        assert (node.returncode, "finished" in output) == (0, True), output
