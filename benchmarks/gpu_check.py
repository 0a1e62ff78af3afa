"""The `cuda` tests and the benchmarks on a real card, with cuDNN and Inductor, as one table.

python -m benchmarks.gpu_check
"""

import logging
import subprocess
import sys
import time

import torch

import autobatch
from benchmarks import finders, guard
from benchmarks.tables import hardware, print_table
from tests.rigs import card
from tests.workloads import language_model, survives


def cuda_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--tb=short", "--continue-on-collection-errors"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    if "failed" in output.splitlines()[-1] or "error" in output.splitlines()[-1]:
        print(output, file=sys.stderr)
    yield "`cuda` tests", output.splitlines()[-1]


def side_by_side():
    chosen = {name: finders.FINDERS[name] for name in ("autobatch", "Lightning binsearch", "Accelerate")}
    for row in finders.compare(finders.OnGpu(), chosen):
        workload, finder = row.pop("workload (true size)"), row.pop("finder")
        yield f"{workload}, {finder}", ", ".join(f"{name}: {value}" for name, value in row.items())


def with_defaults(work, **options):
    began = time.perf_counter()
    report = autobatch.tune(work.model, work.loader(), step=work.loss, **options)
    seconds = time.perf_counter() - began
    card.fresh()
    lasts = "lasts 20 steps" if survives(work.train, report.batch_size, 20) else "FAILS in training"
    share = report.peak_bytes / report.limit_bytes
    return (
        report,
        f"size {report.batch_size}, {share:.0%} of the limit, {len(report.trials)} trials, {seconds:.0f} s, {lasts}",
    )


def libraries():
    work = finders.resnet50()
    with card.leaving(16 * card.GiB):
        yield "ResNet-50, defaults", with_defaults(work)[1]
        report, result = with_defaults(work, objective="fastest", timing_seconds=10)
        rates = ", ".join(f"{rate:.0f} at {size}" for size, rate in report.samples_per_second.items())
        yield 'ResNet-50, `objective="fastest"`', f"{result}; samples a second: {rates}"
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            yield "ResNet-50, `cudnn.benchmark`", with_defaults(work)[1]
    work = language_model("gpt2", 256, "cuda", n_layer=2)
    work.model.compile()
    work.loss = torch.autocast("cuda", torch.bfloat16)(work.loss)
    with card.leaving(16 * card.GiB):
        report, result = with_defaults(work)
        yield "2-layer GPT-2, Inductor, bfloat16", result
        step = autobatch.train_step(work.model, torch.optim.AdamW(work.model.parameters()))(work.loss)
        loss = step(next(iter(work.loader(3 * report.batch_size))))
        yield "The same, guarded at 3 times that size", f"{step.stats}, loss is finite: {bool(loss.isfinite())}"


def overhead():
    net = guard.network(2048).cuda()
    row = guard.decorated("", net, net, 0.02, 300, 2048, "cuda")
    yield (
        f"`train_step` on a step of {row['bare']}",
        f"adds {row['guard adds']}; a recovery adds {row['a recovery adds']}",
    )


def main():
    if not torch.cuda.is_available() or card.IS_DRY:
        sys.exit("gpu-check needs a real GPU with at least 40 GiB.")
    logging.getLogger("autobatch").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (cuda_tests, side_by_side, libraries, overhead)}
    began, rows = time.perf_counter(), []
    for name in sys.argv[1:] or parts:
        for check, result in parts[name]():
            print(f"{time.perf_counter() - began:4.0f} s  {check}: {result}", file=sys.stderr, flush=True)
            rows.append({"check": check, "result": result})
        card.fresh()
    print(f"{hardware()}; {time.perf_counter() - began:.0f} s in all")
    print_table(rows)


if __name__ == "__main__":
    main()
