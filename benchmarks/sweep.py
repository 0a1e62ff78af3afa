"""Refuse every allocation of three guarded steps in turn, on each rank, and compare with an undisturbed run.

tests/rigs/with-referee torchrun --standalone --nproc-per-node 2 -m benchmarks.sweep [--every N] [configuration ...]
"""

import argparse
import gc
import logging

import torch
import torch._dynamo
import torch.distributed as dist

from benchmarks.tables import hardware, print_table
from tests.distributed.sweep import sweep
from tests.distributed.wrapping import CONFIGURATIONS, offload_on_cpu

parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*", default=[name for name in CONFIGURATIONS if "compiled" not in name])
parser.add_argument("--every", type=int, default=1, help="take only every Nth allocation")
options = parser.parse_args()

torch.set_num_threads(1)
logging.getLogger("autobatch").setLevel(logging.ERROR)
dist.init_process_group("gloo")
gc.freeze()
with offload_on_cpu():
    counts = {name: sweep(name, lambda cases: [[case] for case in cases[:: options.every]]) for name in options.names}
if dist.get_rank() == 0:
    print_table([{"configuration": name, "cases recovered": count} for name, count in counts.items()])
    print(
        f"\nAll {sum(counts.values())} cases on {dist.get_world_size()} ranks match the undisturbed run. {hardware()}"
    )
dist.destroy_process_group()
