"""A batch that is far too large: the errors that it costs, the size that it settles on, and the time of its steps.

tests/rigs/with-referee python -m benchmarks.splitting
"""

import gc
import logging
import statistics
import time

import torch

import autobatch
from benchmarks import finders
from benchmarks.tables import hardware, print_table
from tests.rigs import referee
from tests.workloads import SMALL, MiB, largest_passing, survives

TIMES_TOO_LARGE, STEPS = 20, 80
WORKLOADS = {
    "MLP": (SMALL["heavy-mlp"][0], 12),
    "transformer": (SMALL["transformer"][0], 16),
    "GPT-2": (finders.gpt2, 24),
}


def ratio_of_totals(times, others):
    """With its 95% interval. A median would leave out the few steps that try a larger size."""
    ratio = sum(times) / sum(others)
    spread = statistics.stdev(each - ratio * other for each, other in zip(times, others, strict=True))
    return f"{ratio:.3f} ± {1.96 * spread * len(times) ** 0.5 / sum(others):.3f}"


def measure(name, build, mebibytes):
    work = build()
    optimizer = torch.optim.AdamW(work.model.parameters(), 1e-5)

    def by_hand(micro_batches):
        for each in micro_batches:
            (work.loss(each) / len(micro_batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def rows(count):
        return torch.utils.data.default_collate([work.dataset[index % 1000] for index in range(count)])

    def fits(size):
        optimizer.zero_grad()
        return survives(lambda: by_hand([rows(size)] * 2))

    by_hand([rows(2)])
    gc.collect()
    with referee.capacity(referee.live() + mebibytes * MiB):
        true = largest_passing(fits, 10_000)
    optimizer.zero_grad()
    batch, micro_batches = rows(TIMES_TOO_LARGE * true), [rows(true)] * TIMES_TOO_LARGE
    step, plain, guarded = autobatch.train_step(work.model, optimizer)(work.loss), [], []
    turns = [(plain, lambda: by_hand(micro_batches)), (guarded, lambda: step(batch))]
    gc.collect()
    with referee.capacity(referee.live() + mebibytes * MiB):
        step(batch)
        errors = step.stats.recoveries
        for _ in range(STEPS):
            turns.reverse()
            for seconds, run in turns:
                began = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - began)
    return {
        "model (rows that fit)": f"{name} ({true})",
        "errors in the first step": errors,
        f"in {STEPS} more": step.stats.recoveries - errors,
        "micro-batch / what fits": round(step.micro_batch_size / true, 2),
        "time / accumulation by hand": ratio_of_totals(guarded, plain),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("autobatch").setLevel(logging.ERROR)
    print(hardware())
    print_table([measure(name, *each) for name, each in WORKLOADS.items()])
