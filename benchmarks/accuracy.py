"""The search's answer against ground truth, for each kind of model in the tests.

tests/rigs/with-referee python -m benchmarks.accuracy cpu
tests/rigs/with-dry-gpu python -m benchmarks.accuracy gpu
"""

import gc
import sys
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.memory.backends import memory_of
from benchmarks.tables import hardware, print_table
from tests.rigs import card, referee
from tests.workloads import ON_GPU, SMALL, SampleCounter, attack_on, largest_passing, survives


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


def on_card(card_bytes, search, train, *, with_ceiling=False):
    """The ceiling is the largest size that lasts on what the headroom leaves of the card."""

    def lasts(batch_size):
        card.fresh()
        return survives(train, batch_size, 20)

    with card.leaving(card_bytes):
        report = search()
        found = report.batch_size
        # Not by bisection: a size may last although a smaller one does not.
        sizes = sorted({int(found * (1 + percent / 100)) for percent in range(31)}, reverse=True)
        largest = next(filter(lasts, sizes))
        cell = f"{found / largest:.2f}, {len(report.trials)}, {'yes' if lasts(found) else 'no'}"
        if not with_ceiling:
            return cell
        with memory_of(torch.device("cuda")).capped(int(report.limit_bytes * (1 - report.headroom))):
            return f"{cell} (ceiling {next(filter(lasts, sizes)) / largest:.2f})"


def on_gpu(name):
    build, card_bytes = ON_GPU[name]
    work = build()
    work.train(2)
    row = {"model (card)": f"{name} ({card_bytes // card.GiB} GiB)"}
    for label, share in (("whole card", 1), ("half taken", 0.5)):
        row[label] = on_card(card_bytes * share, lambda: autobatch.tune(work.model, work.loader()), work.train)
    return row


def heavy_weights(share):
    work = ON_GPU["heavy-mlp"][0]()
    card_bytes = 3 * sum(parameter.nbytes for parameter in work.model.parameters()) / share
    row = {"weights and AdamW's state / card": share}
    for headroom in (0.05, 0):
        search = partial(autobatch.tune, work.model, work.loader(), headroom=headroom)
        row[f"headroom={headroom}"] = on_card(card_bytes, search, work.train, with_ceiling=headroom > 0)
    return row


def attack(gibibytes):
    with torch.device("cuda"):
        model = nn.Transformer(d_model=4096, batch_first=True)
    rows, step = torch.zeros(1, 10, 4096).expand(4096, -1, -1), attack_on(model)

    def train(batch_size, steps):
        try:
            for _ in range(steps):
                step(rows[:batch_size].contiguous())
        finally:
            model.zero_grad()

    search = partial(autobatch.tune, model, DataLoader(rows), step=step, headroom=0)
    return {"L-BFGS attack, card": f"{gibibytes} GiB", "headroom=0": on_card(gibibytes * card.GiB, search, train)}


torch.set_num_threads(1)
torch.manual_seed(0)
print(hardware())
if sys.argv[1] == "gpu":
    card.set_up()
    print("size / largest that lasts, trials, whether it lasts 20 steps")
    print_table([on_gpu(name) for name in ON_GPU])
    print_table([heavy_weights(share) for share in (0.4, 0.45, 0.5, 0.55)])
    print_table([attack(gibibytes) for gibibytes in (20, 25.56, 32)])
else:
    print("size / true, samples run / true, out-of-memory errors")
    print_table([on_cpu(name) for name in SMALL])
