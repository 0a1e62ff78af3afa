"""What the other tests take for granted about the rigs."""

import sys

import pytest

from tests.rigs.pool import launcher, run_to_the_end

ENDS_DURING_BACKWARD = """
import threading, time, torch

is_inside = threading.Event()

def stay(gradient):
    is_inside.set()
    while True:
        time.sleep(0.001)

tensor = torch.ones(1, device="cuda", requires_grad=True)
tensor.register_hook(stay)
threading.Thread(target=tensor.backward, daemon=True).start()
is_inside.wait()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="later Pythons leave such a thread waiting themselves")
def test_a_script_on_the_dry_gpu_may_end_before_autograds_thread_is_idle():
    if not (prefix := launcher("cuda")):
        pytest.skip("the GPU is real")
    command = [*prefix, sys.executable, "-c", ENDS_DURING_BACKWARD]
    finished = run_to_the_end(command, timeout=100, TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT="2")  # seconds
    assert "outlived Python" in finished.stderr
