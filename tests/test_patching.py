import itertools
import threading
from types import SimpleNamespace

import pytest
import torch

from autobatch.patching import patched
from autobatch.step.autograd import on_backward


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("own", [{}, {"name": "own"}])
def test_patches_may_end_in_any_order(order, own):
    owner = SimpleNamespace(**own)
    patches = {value: patched(owner, "name", value) for value in range(3)}
    for patch in patches.values():
        patch.__enter__()
    for value in order:
        assert owner.name == max(patches)
        patches.pop(value).__exit__(None, None, None)
    assert vars(owner) == own


def test_overlapping_threads_each_see_their_own_backward_passes_and_leave_no_patch():
    original, seen = torch.autograd.backward, []
    entered, left = threading.Event(), threading.Event()

    def other():
        with on_backward(lambda _: seen.append("other")):
            entered.set()
            left.wait()
            torch.ones((), requires_grad=True).backward()

    with on_backward(lambda _: seen.append("main")):
        (thread := threading.Thread(target=other)).start()
        entered.wait()
        torch.ones((), requires_grad=True).backward()
    torch.ones((), requires_grad=True).backward()
    left.set()
    thread.join()
    assert (seen, torch.autograd.backward) == (["main", "other"], original)
