"""The search's answer against ground truth, for each kind of model in the tests.

tests/rigs/with-referee python -m benchmarks.accuracy cpu
tests/rigs/with-dry-gpu python -m benchmarks.accuracy gpu
"""

import gc
import sys

import torch

import autobatch
from benchmarks.tables import hardware, print_table
from tests.rigs import card, referee
from tests.workloads import ON_GPU, SMALL, SampleCounter, largest_passing, survives


def on_cpu(name):
    build, room = SMALL[name]
    work = build()
    gc.collect()
    with referee.capacity(capacity := referee.live() + room):
        true = largest_passing(lambda size: survives(work.train, size), len(work.dataset))
        row = {"model (true size)": f"{name} ({true})"}
        for label, limit in (("limit known", capacity), ("limit hidden", None)):
            counter, refused = SampleCounter(work.model), referee.refused()
            found = autobatch.find_batch_size(work.model, work.loader(), step=work.loss, headroom=0, memory_limit=limit)
            row[label] = f"{found / true:.3f}, {counter.samples / true:.1f}, {referee.refused() - refused}"
    return row


def on_gpu(name):
    build, card_bytes = ON_GPU[name]
    work = build()
    work.train(2)
    row = {"model (card)": f"{name} ({card_bytes // card.GiB} GiB)"}

    def lasts(batch_size):
        card.fresh()
        return survives(work.train, batch_size, 20)

    for label, share in (("whole card", 1), ("half taken", 0.5)):
        with card.leaving(card_bytes * share):
            report = autobatch.tune(work.model, work.loader())
            found = report.batch_size
            # Not by bisection: a size may last although a smaller one does not.
            sizes = sorted({int(found * (1 + percent / 100)) for percent in range(31)}, reverse=True)
            largest = next(filter(lasts, sizes))
            row[label] = f"{found / largest:.2f}, {len(report.trials)}, {'yes' if lasts(found) else 'no'}"
    return row


torch.set_num_threads(1)
torch.manual_seed(0)
print(hardware())
if sys.argv[1] == "gpu":
    card.set_up()
    print("size / largest that lasts, trials, whether it lasts 20 steps")
    print_table([on_gpu(name) for name in ON_GPU])
else:
    print("size / true, samples run / true, out-of-memory errors")
    print_table([on_cpu(name) for name in SMALL])
