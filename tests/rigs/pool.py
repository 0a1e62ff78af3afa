"""Long-lived worker processes that run test functions under a rig, alone or as the ranks of a process group.

A rig has to be preloaded, and importing torch takes seconds, so tests share workers until one of them fails.
"""

import functools
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path

import pytest

RIGS = Path(__file__).parent
ROOT = RIGS.parent.parent
GROUP_TIMEOUT = timedelta(seconds=60)
EXIT_ON_PURPOSE = 77


@functools.cache
def launcher(rig, has_ranks=False):
    """The command prefix that loads the rig. Skips the test where it cannot run."""
    import torch

    from tests.rigs import card

    if rig == "cuda" and card.is_real():
        return []
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the rigs need Linux and a C compiler" + (", and there is no GPU" if rig == "cuda" else ""))
    if rig == "cuda" and not (torch.version.cuda or "").startswith("13"):
        pytest.skip("there is no GPU, and the dry GPU needs torch's CUDA 13 build")
    return [str(RIGS / ("with-referee" if rig == "referee" else "with-dry-nccl" if has_ranks else "with-dry-gpu"))]


def nccl_variables(rank, ranks):
    """With too few real cards, NCCL must be told that ranks may share one, or that each is on another host."""
    import torch

    sharing = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MAX_CTAS": "2"}
    sharing["NCCL_HOSTID"] = f"rank-{rank}"
    return {"NCCL_SOCKET_IFNAME": "lo", **(sharing if 0 < torch.cuda.device_count() < ranks else {})}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks):
    """The command prefix that starts a script on loopback."""
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", str(ranks)]


def run_to_the_end(command, timeout, **variables):
    """The finished process of a command that must succeed. It gets one thread a rank, and gloo on loopback."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
    finished = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout, check=False
    )
    assert finished.returncode == 0, f"status {finished.returncode}:\n{finished.stderr}"
    return finished


class Pool:
    def __init__(self, rig, ranks):
        prefix, self._folder = launcher(rig, bool(ranks)), tempfile.TemporaryDirectory()
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "DRY_GPU_MIB": "40960", "DRY_NCCL_DIR": self._folder.name}
        if ranks:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(ranks)}
        self.connections, self.processes = [], []
        for rank in range(ranks or 1):
            ours, theirs = Pipe()
            command = [*prefix, sys.executable, "-m", __name__, str(theirs.fileno()), rig]
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks else {}
            place |= nccl_variables(rank, ranks) if ranks and rig == "cuda" else {}
            self.processes.append(
                subprocess.Popen(command, env=environment | place, pass_fds=[theirs.fileno()], cwd=ROOT)
            )
            self.connections.append(ours)
            theirs.close()

    def run(self, function, arguments, timeout):
        """What each rank returned. Fails the test as soon as one raises, dies or outlasts the timeout."""
        for connection in self.connections:
            connection.send((function.__module__, function.__name__, arguments))
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [each for rank, each in enumerate(self.connections) if rank not in results]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                pytest.fail(f"only ranks {sorted(results)} had finished after {timeout} s")
            rank = self.connections.index(ready[0])
            try:
                verdict, results[rank] = ready[0].recv()
            except (EOFError, ConnectionError):
                verdict, results[rank] = "returned", self.processes[rank].wait()
                if results[rank] != EXIT_ON_PURPOSE:
                    pytest.fail(f"rank {rank} died with status {results[rank]}")
            if verdict == "skipped":
                pytest.skip(results[rank])
            if verdict == "raised":
                pytest.fail(f"on rank {rank}:\n{results[rank]}", pytrace=False)
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:  # all at once, or the last would log that the first has gone
            process.send_signal(signal.SIGSTOP)
        for process in self.processes:
            process.kill()
            process.wait()
        self._folder.cleanup()


def locals_of(error, function_name):
    """A worker's assertions are not rewritten to show their values."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == function_name]
    plain = int | float | str | list | tuple
    return {name: str(value)[:200] for f in frames for name, value in f.f_locals.items() if isinstance(value, plain)}


def serve(connection, rig):
    import faulthandler
    import gc

    import torch
    import torch._dynamo
    import torch.distributed as dist

    from tests.rigs import card

    faulthandler.enable()
    if rig == "cuda":
        card.set_up()
    if "RANK" in os.environ:
        dist.init_process_group("cpu:gloo,cuda:nccl" if rig == "cuda" else "gloo", timeout=GROUP_TIMEOUT)
    while True:
        try:
            module, name, arguments = connection.recv()
        except EOFError:
            return
        try:
            function = getattr(importlib.import_module(module), name)
            gc.collect()
            gc.freeze()  # recovery collects garbage, which would otherwise walk all of torch each time
            torch.manual_seed(0)
            reply = "returned", function(**arguments)
            if rig == "cuda" and "RANK" in os.environ:
                torch.cuda.synchronize()  # a collective that only this rank issued would never finish
                assert not card.nccl_counter("mismatches").value, "the ranks made different NCCL calls"
        except pytest.skip.Exception as skipped:
            reply = "skipped", str(skipped)
        except BaseException as error:
            reply = "raised", f"{traceback.format_exc()}with {locals_of(error, name)}"
        gc.unfreeze()
        connection.send(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2])
