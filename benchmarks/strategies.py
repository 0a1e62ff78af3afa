"""Each strategy's time and smallest memory on one model, and what the analysis costs.

tests/rigs/with-referee python -m benchmarks.strategies
"""

import logging
import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from benchmarks.tables import hardware, print_table
from tests.rigs import referee

ROWS, TOKENS, WIDTH = 64, 64, 64


def network(norm):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), norm(), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    return nn.Sequential(*(block() for _ in range(12)), nn.Flatten(), nn.Linear(TOKENS * WIDTH, 16))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def contrast(model, batch):
    embedding = F.normalize(model(batch[0]))
    return F.cross_entropy(embedding @ embedding.T, torch.arange(len(embedding)))


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(name, model, loss):
    batch = torch.randn(ROWS, TOKENS, WIDTH), torch.randint(16, (ROWS,)).masked_fill(torch.arange(ROWS) % 5 == 0, -100)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def plain():
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def guarded(share):
        """The step once it has settled in this share of the memory, or None."""
        step = autobatch.train_step(model, optimizer, exact=True, on_unfit="skip")(lambda batch: loss(model, batch))
        with referee.capacity(held + int(share * wanted)):
            return None if step(batch) is None else step

    held = referee.live()
    wanted = referee.peak_of(plain) - held
    first = seconds_of(lambda: guarded(0.4))
    step = guarded(0.4)
    ratios = [seconds_of(lambda: step(batch)) / seconds_of(plain) for _ in range(7)]  # before it tries to grow
    smallest, share = step, 0.4
    while tighter := guarded(share * 0.8):
        smallest, share = tighter, share * 0.8
    return {
        "step": name,
        "in 40% of the memory": f"{step.strategy}, {step.micro_batch_size} rows",
        "time / plain": f"{statistics.median(ratios):.2f}",
        "first step": f"{first:.1f} s",
        "least memory": f"{share:.0%}, by {smallest.strategy}",
    }


def main():
    torch.set_num_threads(1)
    logging.getLogger("autobatch").setLevel(logging.ERROR)
    rows = [
        measure("Cross-entropy with ignored labels", network(lambda: nn.LayerNorm(4 * WIDTH)), classify),
        measure("Contrastive loss", network(lambda: nn.LayerNorm(4 * WIDTH)), contrast),
        measure("BatchNorm", network(lambda: nn.BatchNorm1d(TOKENS)), classify),
    ]
    print(hardware())
    print_table(rows)


if __name__ == "__main__":
    main()
