"""The GPU under test, real or dry, behind one interface."""

import ctypes
import gc
import os
from contextlib import contextmanager

import torch

GiB = 2**30
IS_DRY = hasattr(ctypes.CDLL(None), "dry_total")


def is_real():
    return torch.cuda.is_available() and not IS_DRY


def set_up():
    if IS_DRY:
        from tests.rigs import dry_gpu  # noqa: F401
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def nccl_counter(name):
    """One of the stand-in's. With real NCCL, a number of its own."""
    return ctypes.c_size_t.in_dll(ctypes.CDLL(None), f"dry_nccl_{name}") if IS_DRY else ctypes.c_size_t()


def is_a_rank_waiting_with_gil():
    """Only the stand-in for NCCL can tell."""
    return os.path.exists(os.path.join(os.environ["DRY_NCCL_DIR"], "waiting-with-gil"))


def fresh():
    """Put the allocator as a new process would find it."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def tensor_bytes():
    """What is allocated, less the workspaces that cuBLAS keeps for each thread that has used it."""
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


@contextmanager
def leaving(nbytes):
    """Play another process, which takes all of the card but `nbytes`."""
    fresh()
    taken = int(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - nbytes)
    if IS_DRY:
        from tests.rigs import dry_gpu

        dry_gpu.set_foreign(taken)
        try:
            yield
        finally:
            dry_gpu.set_foreign(0)
        return
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    if status := driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(taken)):
        raise RuntimeError(f"could not take {taken} bytes of the card: CUDA status {status}")
    try:
        yield
    finally:
        driver.cuMemFree_v2(address)
