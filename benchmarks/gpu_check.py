"""The `cuda` tests and the benchmarks on a real card, with cuDNN, Inductor and NCCL, as one table.

python -m benchmarks.gpu_check [part ...]

On the dry GPU it shows only that the check itself runs.
"""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE

import torch

import autobatch
from benchmarks import compiled, estimate, finders, guard
from benchmarks.tables import hardware, print_table
from tests.rigs import card
from tests.workloads import survives

FAILED = "FAILED"


def cuda_tests():
    files = [path for path in sorted(Path("tests").rglob("test_*.py")) if "mark.cuda" in path.read_text()]
    workers = os.cpu_count() // 2  # a test of ranks keeps two cores busy
    for markers, count in (("cuda and not whole_card", workers), ("whole_card", 0)):
        options = ["-q", "--tb=short", "-m", markers, f"--numprocesses={count}", "--dist=worksteal"]
        finished = subprocess.run([sys.executable, "-m", "pytest", *options, *files], stdout=PIPE, text=True)
        if finished.returncode:
            print(finished.stdout, file=sys.stderr)
        yield f"Tests marked `{markers}`", marked(finished.stdout.strip().rpartition("\n")[2], not finished.returncode)


def marked(result, is_good):
    return result if is_good else f"{FAILED}: {result}"


def listed(row):
    return ", ".join(f"{name}: {value}" for name, value in row.items() if value != "")


def side_by_side():
    chosen = {name: finders.FINDERS[name] for name in ("autobatch", "Lightning binsearch", "Accelerate")}
    for row in finders.compare(finders.OnGpu(), chosen):
        workload, finder = row.pop("workload (true size)"), row.pop("finder")
        yield f"{workload}, {finder}", marked(listed(row), finder != "autobatch" or row["epoch survives"] == "yes")


def with_defaults(work, **options):
    began = time.perf_counter()
    report = autobatch.tune(work.model, work.loader(), step=work.loss, **options)
    seconds = time.perf_counter() - began
    card.fresh()
    lasts = "lasts 20 steps" if survives(work.train, report.batch_size, 20) else f"{FAILED} in training"
    share = report.peak_bytes / report.limit_bytes
    return (
        report,
        f"size {report.batch_size}, {share:.0%} of the limit, {len(report.trials)} trials, {seconds:.0f} s, {lasts}",
    )


def cudnn():
    work = finders.resnet50()
    with card.leaving(16 * card.GiB):
        yield "ResNet-50, defaults", with_defaults(work)[1]
        report, result = with_defaults(work, objective="fastest", timing_seconds=10)
        rates = ", ".join(f"{rate:.0f} at {size}" for size, rate in report.samples_per_second.items())
        yield 'ResNet-50, `objective="fastest"`', f"{result}; samples a second: {rates}"
        with torch.backends.cudnn.flags(enabled=not card.IS_DRY, benchmark=True):
            yield "ResNet-50, `cudnn.benchmark`", with_defaults(work)[1]


def inductor():
    row = compiled.measure("gpt2", 16 * card.GiB, is_guarded=False, looks_higher=False)
    yield "2-layer GPT-2, Inductor, bfloat16", marked(listed(row), "no" not in row.values())
    work = compiled.compiled("gpt2")
    step, batch = compiled.guarded(work), next(iter(work.loader(3 * row["size"])))
    with card.leaving(16 * card.GiB):
        for _ in range(12):
            step(batch)
    result = f"{step.stats}, in micro-batches of {step.micro_batch_size}"
    yield "The same under `train_step`, at three times that size", marked(result, step.stats.split_steps == 12)


def estimates():
    for name, ranks in (("llama", 1), ("llama", 8), ("t5", 1), ("vit", 1), ("resnet", 1)):
        row = estimate.compare(name, ranks)
        is_near = abs(row["peak / true"] - 1) <= 0.05 and abs(row["size / true"] - 1) <= 0.1
        yield f"`estimate` for {row.pop('model')}", marked(listed(row), is_near)


def overhead():
    net = guard.network(2048).cuda()
    row = guard.decorated("", net, net, 0.02, 300, 2048, "cuda")
    yield (
        f"`train_step` on a step of {row['bare']}",
        f"adds {row['guard adds']}; a recovery adds {row['a recovery adds']}",
    )


def main():
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 38 * card.GiB:
        sys.exit("gpu-check needs a GPU of 40 GB or more.")
    card.set_up()
    logging.getLogger("autobatch").setLevel(logging.ERROR)
    # Inductor goes last, because it leaves a model on the card, which would count in later peaks.
    parts = {part.__name__: part for part in (cuda_tests, side_by_side, cudnn, estimates, overhead, inductor)}
    began, rows = time.perf_counter(), []
    for name in sys.argv[1:] or parts:
        for check, result in parts[name]():
            print(f"{time.perf_counter() - began:4.0f} s  {check}: {result}", file=sys.stderr, flush=True)
            rows.append({"check": check, "result": result})
        card.fresh()
    print(f"{hardware()}; {time.perf_counter() - began:.0f} s in all")
    print_table(rows)
    sys.exit(any(FAILED in row["result"] for row in rows))


if __name__ == "__main__":
    main()
