"""The search on models compiled with Inductor, and whether its answer lasts however training comes by its graphs.

tests/rigs/with-dry-gpu python -m benchmarks.compiled [model ...]      (without the prefix on a real card)
"""

import logging
import sys

import torch

import autobatch
from benchmarks.tables import hardware, print_table
from tests.rigs import card
from tests.workloads import ON_GPU, survives

STEPS = 20
MARGIN = 0.85


def compiled(name):
    work = ON_GPU[name][0]()
    work.train(2)  # gives lazy layers their shapes
    torch.compiler.reset()
    work.model.compile()
    work.loss = torch.autocast("cuda", torch.bfloat16)(work.loss)
    return work


def guarded(work):
    return autobatch.train_step(work.model, torch.optim.AdamW(work.model.parameters()))(work.loss)


def lasts(work, batch_size, *, is_guarded, recompiles):
    """With `recompiles`, as in a new process, which compiles from torch's cache."""
    if recompiles:
        torch.compiler.reset()
    card.fresh()
    if not is_guarded:
        return survives(work.train, batch_size, STEPS)
    step = guarded(work)
    for _, batch in zip(range(STEPS), work.loader(batch_size), strict=False):
        step(batch)
    return not step.stats.recoveries


def measure(name, room, *, is_guarded, looks_higher=True):
    def verdict(batch_size, recompiles):
        return "yes" if lasts(work, batch_size, is_guarded=is_guarded, recompiles=recompiles) else "no"

    work = compiled(name)
    with card.leaving(room):
        report = autobatch.tune(work.model, work.loader(), step=guarded(work) if is_guarded else work.loss)
        row = {
            "size": report.batch_size,
            "sizes compiled": len({trial.batch_size for trial in report.trials if not trial.is_probe}),
            "lasts": verdict(report.batch_size, False),
            "lasts when compiled anew": verdict(report.batch_size, True),
        }
        if looks_higher:
            higher = int(report.batch_size / MARGIN) + 1
            row[f"so does size / {MARGIN}"] = "no" if "no" in (verdict(higher, True) for _ in range(2)) else "yes"
    return row


def main(names):
    torch.set_num_threads(1)
    card.set_up()
    logging.getLogger("autobatch").setLevel(logging.ERROR)
    rows = []
    for name in names or ON_GPU:
        room = ON_GPU[name][1]
        for is_guarded in (False, True):
            labels = {
                "model (card)": f"{name} ({room // card.GiB} GiB)",
                "loop": "train_step" if is_guarded else "plain",
            }
            rows.append(labels | measure(name, room, is_guarded=is_guarded))
            print(rows[-1], file=sys.stderr, flush=True)
    print(hardware())
    print_table(rows)


if __name__ == "__main__":
    main(sys.argv[1:])
