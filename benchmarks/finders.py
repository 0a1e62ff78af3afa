"""Every finder on the same workloads under the same capacity.

tests/rigs/with-referee python -m benchmarks.finders cpu
tests/rigs/with-dry-gpu python -m benchmarks.finders gpu      (without the prefix on a real card)
"""

import gc
import random
import statistics
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset

from benchmarks.peers import FINDERS
from benchmarks.tables import hardware, print_table
from tests.rigs import card, referee
from tests.rigs.card import GiB
from tests.workloads import Images, MiB, SampleCounter, Workload, conv_net, language_model, largest_passing, survives

FLOOR = "(one step)"
SMALL_GPT2 = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 2000, "n_positions": 128}


class Setting(NamedTuple):
    limit: int | None
    guess: int
    true: int


def conv():
    return Workload(conv_net(), TensorDataset(torch.randn(2048, 3, 32, 32), torch.randint(10, (2048,))))


def mlp():
    layers = [nn.Sequential(nn.Linear(768, 768), nn.ReLU()) for _ in range(4)]
    return Workload(nn.Sequential(*layers), TensorDataset(torch.randn(8192, 768), torch.randint(10, (8192,))))


def gpt2():
    work = language_model("gpt2", 64, **SMALL_GPT2)
    work.dataset.count = 1024
    return work


def gpt2_long_tailed():
    chance, work = random.Random(0), gpt2()
    work.dataset = [torch.ones(min(128, int(8 * chance.paretovariate(2.5))), dtype=torch.int64) for _ in range(4096)]
    work.collate_fn = lambda rows: dict.fromkeys(("input_ids", "labels"), pad_sequence(rows, batch_first=True))
    return work


def resnet50():
    import torchvision

    return Workload(torchvision.models.resnet50().cuda(), Images(224))


CPU = {
    "conv net": (conv, 96 * MiB),
    "MLP": (mlp, 72 * MiB),
    "GPT-2": (gpt2, 160 * MiB),
    "GPT-2, long tail": (gpt2_long_tailed, 160 * MiB),
}
GPU = {
    "GPT-2": (lambda: language_model("gpt2", 256, "cuda"), 16 * GiB),
    "BART": (lambda: language_model("bart", 128, "cuda"), 16 * GiB),
    "ResNet-50": (resnet50, 16 * GiB),
}


class OnCpu:
    workloads, has_values, true_steps, rounds = CPU, True, 2, 3
    errors = staticmethod(referee.refused)
    fresh = staticmethod(gc.collect)

    @contextmanager
    def limited(self, room):
        with referee.capacity(limit := referee.live() + room):
            yield limit

    def epoch(self, work, batch_size):
        optimizer = torch.optim.AdamW(work.model.parameters())
        for batch in DataLoader(work.dataset, batch_size, collate_fn=work.collate_fn):
            work.loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()


class OnGpu:
    workloads, has_values, true_steps, rounds = GPU, not card.IS_DRY, 4, 1
    fresh = staticmethod(card.fresh)

    def errors(self):
        return torch.cuda.memory_stats()["num_ooms"]

    @contextmanager
    def limited(self, room):
        with card.leaving(room):
            yield None

    def epoch(self, work, batch_size):
        work.train(batch_size, steps=20)


def costliest_first(work):
    if not isinstance(work.dataset, list):
        return work
    order = sorted(range(len(work.dataset)), key=lambda index: -len(work.dataset[index]))
    return Workload(work.model, Subset(work.dataset, order), work.loss_fn, work.collate_fn)


def fingerprint(model):
    values = [float(tensor.double().sum()) for tensor in model.state_dict().values()]
    return values, bytes(torch.get_rng_state().tolist())


def measure(device, finder, work, setting):
    def passes(run, *arguments):
        work.model.zero_grad()
        device.fresh()
        return survives(run, *arguments)

    before = fingerprint(work.model)
    work.model.zero_grad()
    device.fresh()
    counter, errors, began = SampleCounter(work.model), device.errors(), time.perf_counter()
    try:
        found = finder(work, setting)
    except RuntimeError:
        found = None
    seconds, errors = time.perf_counter() - began, device.errors() - errors
    counter.hook.remove()
    changed = [name for name, a, b in zip(("weights", "RNG"), before, fingerprint(work.model), strict=True) if a != b]
    return {
        "size / true": f"{found / setting.true:.2f}" if found else "raises",
        "samples / true": f"{counter.samples / setting.true:.1f}",
        "errors": errors,
        "seconds": round(seconds, 2) if device.has_values else "",
        "epoch survives": "" if not found else "yes" if passes(device.epoch, work, found) else "no",
        "changed": (", ".join(changed) or "nothing") if device.has_values else "",
    }


def one_step(work, setting):
    """Not a finder, but the least that one could do and still have seen its answer run."""
    costliest_first(work).train(setting.true, steps=1)
    return setting.true


def compare(device, finders):
    """The finders take turns, and the round of median time counts for each."""
    rows = []
    for name, (build, room) in device.workloads.items():
        torch.manual_seed(0)
        work = build()
        work.train(2)
        device.fresh()
        with device.limited(room) as limit:

            def passes(size, worst=costliest_first(work)):  # noqa: B008
                device.fresh()
                return survives(worst.train, size, device.true_steps)

            true = largest_passing(passes, len(work.dataset))
            setting = Setting(limit, min(2 ** (true.bit_length() + 1), len(work.dataset)), true)
            rounds = [[measure(device, each, work, setting) for each in finders.values()] for _ in range(device.rounds)]
            for finder_name, *results in zip(finders, *rounds, strict=True):
                result = sorted(results, key=lambda each: each["seconds"])[device.rounds // 2]
                rows.append({"workload (true size)": f"{name} ({true})", "finder": finder_name, **result})
        del work, passes
    return rows


def main(where):
    torch.set_num_threads(1)
    if where == "gpu":
        card.set_up()
    device = OnGpu() if where == "gpu" else OnCpu()
    rows = compare(device, FINDERS | {FLOOR: one_step} if device.has_values else FINDERS)
    print(hardware())
    print_table([{key: value for key, value in row.items() if any(other[key] != "" for other in rows)} for row in rows])
    if device.has_values:
        names = "autobatch", "Lightning binsearch", FLOOR
        ours, theirs, floor = (
            statistics.geometric_mean(row["seconds"] for row in rows if row["finder"] == name) for name in names
        )
        print(f"\nLightning's binsearch takes {theirs / ours:.1f} times as long as autobatch (geometric means).")
        print(f"In steps at the true size, they take {theirs / floor:.1f} and {ours / floor:.1f}.")


if __name__ == "__main__":
    main(sys.argv[1])
