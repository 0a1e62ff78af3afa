"""The search's time through `AutoBatch` and on two ranks, beside the plain search's.

python -m benchmarks.searches
torchrun --standalone --nproc-per-node 2 -m benchmarks.searches
"""

import logging
import os
import statistics
import time
from contextlib import suppress

import lightning
import torch
import torch.distributed as dist

import autobatch
from autobatch.lightning import AutoBatch
from benchmarks import finders
from benchmarks.peers import Module
from benchmarks.tables import hardware, print_table
from tests.workloads import Workload


class StopBeforeTraining(lightning.Callback):
    def on_train_start(self, *_):
        raise StopIteration


def plain(work, limit):
    is_local = dist.is_initialized() and not hasattr(work.model, "module")
    autobatch.tune(work.model, work.loader(), step=work.loss, memory_limit=limit, headroom=0, local=is_local)


def through_lightning(work, limit):
    """All of `fit` up to its first step."""
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    callbacks = [AutoBatch(memory_limit=limit, headroom=0), StopBeforeTraining()]
    with suppress(StopIteration):
        lightning.Trainer(accelerator="cpu", callbacks=callbacks, max_epochs=1, **quiet).fit(Module(work))


def under_ddp(work, limit):
    model = torch.nn.parallel.DistributedDataParallel(work.model)
    plain(Workload(model, work.dataset, work.loss_fn, work.collate_fn), limit)


def compare(name, other):
    build, limit = finders.CPU[name]
    work, times = build(), {plain: [], other: []}
    limit += autobatch.tune(work.model, work.loader(), step=work.loss, max_batch_size=1).peak_bytes
    for _ in range(4):
        for search, taken in times.items():
            began = time.perf_counter()
            search(work, limit)
            taken.append(time.perf_counter() - began)
    alone, within = (statistics.median(taken[1:]) for taken in times.values())
    return {
        "workload": name,
        "plain": f"{alone:.2f} s",
        other.__name__: f"{within:.2f} s",
        "ratio": round(within / alone, 2),
    }


def main():
    torch.set_num_threads(1)
    logging.getLogger("autobatch").setLevel(logging.ERROR)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rows = [compare(name, under_ddp if "RANK" in os.environ else through_lightning) for name in list(finders.CPU)[:3]]
    if os.environ.get("RANK", "0") == "0":
        print(hardware())
        print_table(rows)


if __name__ == "__main__":
    main()
