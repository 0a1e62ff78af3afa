"""`autobatch.estimate` beside what a GPU's allocator does, alone and as one of eight FSDP ranks.

DRY_GPU_MIB=40960 tests/rigs/with-dry-gpu python -m benchmarks.estimate [architecture ...]
python -m benchmarks.estimate commands
"""

import resource
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, nullcontext
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import autobatch
from autobatch.search.estimate import CONTEXT_BYTES, NCCL_BYTES
from autobatch.strategies.checkpoint import blocks_of
from benchmarks.tables import hardware, print_table
from tests.rigs import card
from tests.workloads import survives

CARD = 16 * card.GiB
DECODER = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4, "num_attention_heads": 32}
# For each: the task, the config, the length or side, and the precision.
ARCHITECTURES = {
    "llama": ("CausalLM", {**DECODER, "num_key_value_heads": 8}, 512, "bfloat16"),
    "qwen2": ("CausalLM", {**DECODER, "num_key_value_heads": 4, "vocab_size": 64000}, 256, "autocast"),
    "gpt2": ("CausalLM", {"n_layer": 6}, 512, "float32"),
    "opt": ("CausalLM", {"num_hidden_layers": 6}, 512, "autocast"),
    "bert": ("MaskedLM", {"num_hidden_layers": 6}, 256, "autocast"),
    "t5": ("Seq2SeqLM", {"decoder_start_token_id": 0}, 256, "float32"),
    "vit": ("ImageClassification", {"num_hidden_layers": 6}, 224, "autocast"),
    "resnet": ("ImageClassification", {}, 224, "float32"),
}


class Job:
    def __init__(self, name):
        task, config, self.length, self.precision = ARCHITECTURES[name]
        self.auto, self.has_images = getattr(transformers, f"AutoModelFor{task}"), "Image" in task
        self.config = transformers.AutoConfig.for_model(name, use_cache=False, **config)

    def build(self):
        return self.auto.from_config(
            self.config, dtype=torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        )

    def batch(self, rows, device="cpu"):
        if self.has_images:
            images = torch.zeros(rows, 3, self.length, self.length, device=device)
            return {"pixel_values": images, "labels": torch.zeros(rows, dtype=torch.int64, device=device)}
        tokens = torch.zeros(rows, self.length, dtype=torch.int64, device=device)
        return {"input_ids": tokens, "labels": tokens}

    def loss(self, model, batch):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.precision == "autocast"):
            return model(**batch).loss


@contextmanager
def as_one_of_eight(model):
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = dist.device_mesh.init_device_mesh("cuda", (8,))
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh)
    yield
    dist.destroy_process_group()


def compare(name, world_size):
    job = Job(name)
    options = {"step": job.loss, "memory_limit": CARD, "world_size": world_size, "sharded": True}
    report, usual = (autobatch.estimate(job.build, job.batch(2), headroom=share, **options) for share in (0, 0.05))
    estimated = report.peak_bytes - report.breakdown.unused_reserved_bytes
    with torch.device("cuda"):
        model = job.build().train()

    def train(rows):
        model.zero_grad()
        card.fresh()
        torch.cuda.reset_peak_memory_stats()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            job.loss(model, job.batch(rows, "cuda")).backward()
            optimizer.step()
            optimizer.zero_grad()

    def lasts(rows):
        has_passed = survives(train, rows)
        autobatch.reshard_and_cleanup(model)
        return has_passed

    with as_one_of_eight(model) if world_size > 1 else nullcontext():
        train(report.batch_size)
        peak = torch.cuda.max_memory_allocated()
        with card.leaving(CARD - CONTEXT_BYTES - NCCL_BYTES * (world_size > 1)):
            has_lasted = ["yes" if lasts(each.batch_size) else "no" for each in (report, usual)]
            # A size can fail where a larger one lasts, so scan down from one whose tensors alone overfill the card.
            most = int(report.batch_size * (CARD - report.breakdown.other_processes_bytes) / estimated * 1.1)
            size = next(rows for rows in range(most, 0, -max(most // 100, 1)) if lasts(rows))
    return {
        "model": f"{name}, {job.precision}",
        "ranks": world_size,
        "peak / true": round(estimated / peak, 3),
        "size": report.batch_size,
        "true size": size,
        "size / true": round(report.batch_size / size, 2),
        "it lasts": has_lasted[0],
        "with the default headroom": has_lasted[1],
    }


def large():
    """Llama 3's 70B shape, in a process of its own."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(
            **sizes, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192
        )
        config.save_pretrained(folder)
        began = time.perf_counter()
        command = [sys.executable, "-m", "autobatch", "estimate", folder, "--gpus", "16", "--checkpointing", "--json"]
        report = autobatch.Report.model_validate_json(subprocess.run(command, capture_output=True, check=True).stdout)
    mebibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"70B on 16 GPUs: size {report.batch_size}, in {time.perf_counter() - began:.0f} s and {mebibytes:.0f} MiB")


def beside_accelerate(name="distilbert/distilgpt2"):
    """Its figure is the same for every batch size and length."""
    subprocess.run(
        [Path(sys.executable).with_name("accelerate"), "estimate-memory", name, "--dtypes", "float32"], check=True
    )
    subprocess.run(
        [sys.executable, "-m", "autobatch", "estimate", name, "--dtype", "float32", "--memory", "16GiB"], check=True
    )


def main():
    if "commands" in sys.argv:
        large()
        return beside_accelerate()
    card.set_up()
    transformers.logging.set_verbosity_error()
    print(hardware())
    warnings.simplefilter("ignore")
    rows = []
    for name, world_size in product(sys.argv[1:] or ARCHITECTURES, (1, 8)):
        rows.append(compare(name, world_size))
        print(rows[-1], file=sys.stderr, flush=True)
    return print_table(rows)


if __name__ == "__main__":
    main()
