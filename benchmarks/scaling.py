"""How the search's time grows with depth, how near it is to its floor, and the host memory that its saved state takes.

python -m benchmarks.scaling
"""

import multiprocessing
import resource
import time

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.distributed.model import WrappedModel
from autobatch.state.inventory import Inventory
from autobatch.state.saved import SavedState
from benchmarks.tables import hardware, print_table


def search_seconds(layers):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(layers)))
    loader, runs = DataLoader(torch.randn(2000, 16, 64)), []
    limit = autobatch.tune(model, loader, max_batch_size=128).peak_bytes
    for _ in range(3):
        began = time.perf_counter()
        report = autobatch.tune(model, loader, memory_limit=limit, headroom=0)
        runs.append((time.perf_counter() - began, report.trials[-1].seconds))
    seconds, floor = min(runs)
    return {"layers": layers, "search": f"{seconds:.2f} s", "its confirming trial": f"{floor:.2f} s"}


def plain_steps(model, loader):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(loader.dataset).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def many_tensors(work):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(2500)))
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    work(model, DataLoader(torch.randn(256, 4)))
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "5,000 parameter tensors": work.__name__,
        "time": f"{seconds:.1f} s",
        "host memory": f"{(peak - before) / 2**20:.0f} MiB",
    }


def saved_growth(mebibytes):
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(mebibytes // 16)))
    before = psutil.Process().memory_info().rss
    saved = SavedState(Inventory(WrappedModel(model), []), is_deep=True)
    saved.restore()
    grown = psutil.Process().memory_info().rss - before
    saved.close()
    return {"model": f"{mebibytes} MiB", "saved state's resident memory": f"{grown / 2**20:.1f} MiB"}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(hardware())
    # A process for each, because the peak of resident memory cannot be reset.
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, [1], maxtasksperchild=1) as pool:
        print_table(pool.map(many_tensors, [plain_steps, autobatch.tune], chunksize=1))
    print_table([search_seconds(layers) for layers in (4, 40)])
    print_table([saved_growth(mebibytes) for mebibytes in (128, 1280)])
