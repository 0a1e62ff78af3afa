"""What the guard costs a healthy step, and what a recovery costs.

python -m benchmarks.guard
torchrun --standalone --nproc-per-node 2 -m benchmarks.guard

Bare and guarded steps alternate on one model, and the figure is the median of their differences. For models of many
modules it is the mean, which counts the rare slow steps too.
"""

import gc
import logging
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader

import autobatch
from benchmarks.tables import hardware, print_table


def seconds_of(work):
    if dist.is_initialized():
        dist.barrier()
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def network(width=256):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(4)))


def batch_taking(seconds, step, width=256, device="cpu"):
    torch.empty(30 * 2**20, dtype=torch.uint8)  # once glibc has freed a large block, it changes how it allocates
    rows = 256
    for _ in range(5):
        batch = torch.randn(rows, width, device=device)
        taken = torch.tensor(statistics.median(seconds_of(lambda batch=batch: step(batch)) for _ in range(15)))
        if dist.is_initialized():
            dist.all_reduce(taken, dist.ReduceOp.MAX)
        rows = min(int(rows * seconds / taken), 2**15)
    return torch.randn(rows, width, device=device)


def row_for(name, bare_times, guarded_times, recovery=""):
    extra = [guarded - bare for bare, guarded in zip(bare_times, guarded_times, strict=True)]
    step, overhead = statistics.median(bare_times), statistics.median(extra)
    quartiles = statistics.quantiles(extra)
    error = 1.57 * (quartiles[2] - quartiles[0]) / len(extra) ** 0.5  # of a median, at about 95%
    return {
        "step": name,
        "bare": f"{step * 1e3:.0f} ms",
        "guard adds": f"{overhead * 1e3:.2f} ms ({overhead / step:.1%} ± {error / step:.1%})",
        "a recovery adds": recovery,
    }


def seconds_after_error(step, batch, module):
    """From an error in the module's backward pass on rank 0 to the end of the step. What ran before it is lost work."""
    reached = []

    def fail(_):
        reached.append(time.perf_counter_ns())  # a float would be taken out again with the failed attempt's results
        if os.environ.get("RANK", "0") == "0":
            raise torch.OutOfMemoryError("Out of memory, injected into the backward pass.")

    def after_forward(_, __, output):
        hook.remove()
        output.register_hook(fail)

    hook, recoveries = module.register_forward_hook(after_forward), step.stats.recoveries
    seconds_of(lambda: step(batch))
    assert step.stats.recoveries == recoveries + 1
    assert reached or os.environ.get("RANK", "0") != "0"  # another rank may be stopped before it gets there
    return (time.perf_counter_ns() - reached[0]) / 1e9 if reached else 0.0


def decorated(name, model, inner, seconds, pairs, width=256, device="cpu"):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def loss(batch):
        return model(batch).square().mean()

    def bare(batch):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    batch, guarded = batch_taking(seconds, bare, width, device), autobatch.train_step(model, optimizer)(loss)
    times = {bare: [], guarded: []}
    for index in range(pairs):
        for step in list(times)[:: 1 if index % 2 else -1]:
            times[step].append(seconds_of(lambda step=step: step(batch)))
    recoveries = []
    for _ in range(5):
        step = autobatch.train_step(model, optimizer)(loss)
        step(batch)
        whole = step.state_dict()
        recoveries.append(seconds_after_error(step, batch, inner[1]) - statistics.median(times[bare]))
        step.load_state_dict(whole)  # it keeps its analysis
        step(batch)
        recoveries.append(seconds_after_error(step, batch, inner[1]) - statistics.median(times[bare]))
    first, later = (f"{statistics.median(recoveries[start::2]) * 1e3:.0f} ms" for start in (0, 1))
    return row_for(name, times[bare], times[guarded], f"{first} at first, then {later}")


def under_lightning(seconds, pairs):
    import lightning

    from autobatch.lightning import AutoBatch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.starts = network(), []

        def on_train_batch_start(self, *_):
            self.starts.append(time.perf_counter())

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-5)

    def step_times(*callbacks):
        module, quiet = Module(), {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, enable_checkpointing=False, callbacks=list(callbacks), **quiet
        )
        trainer.fit(module, DataLoader([batch] * 13, batch_size=None))
        return [later - earlier for earlier, later in zip(module.starts[2:], module.starts[3:], strict=False)]

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    net = network()
    batch = batch_taking(0.8 * seconds, lambda batch: net(batch).square().mean().backward())
    bare, guarded = [], []
    for _ in range(pairs // 10):  # a Trainer cannot alternate, so short runs do
        bare += step_times()
        guarded += step_times(AutoBatch(keep_batch_size=True))
    return row_for("Lightning", bare, guarded)


def with_many_modules(name, model, loss):
    """The layers are narrow and the batch is tiny, since the guard's time depends on neither."""
    optimizer, batch = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0), torch.zeros(2)

    def bare(batch):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    guarded = autobatch.train_step(model, optimizer)(loss)
    for _ in range(8):
        guarded(batch)
    gc.collect()
    collections, times = gc.get_stats()[2]["collections"], {bare: [], guarded: []}
    for _ in range(200):
        for step, taken in times.items():
            taken.append(seconds_of(lambda step=step: step(batch)))
    extra = [later - earlier for earlier, later in zip(*times.values(), strict=True)]
    error = 1.96 * statistics.stdev(extra) / len(extra) ** 0.5
    return {
        "model (modules)": f"{name} ({len(list(model.modules()))})",
        "guard adds": f"{statistics.mean(extra) * 1e3:.1f} ± {error * 1e3:.1f} ms",
        "full garbage collections": gc.get_stats()[2]["collections"] - collections,
    }


def large_models():
    import peft
    import torchvision
    import transformers

    resnet, images, tokens = torchvision.models.resnet50(), torch.randn(2, 3, 8, 8), torch.ones(2, 4, dtype=torch.int64)
    yield with_many_modules("ResNet-50", resnet, lambda _: resnet(images).sum())
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 100}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=32, **sizes))
    yield with_many_modules("Llama, 32 layers", llama, lambda _: llama(tokens, labels=tokens).loss)
    lora = peft.get_peft_model(llama, peft.LoraConfig(target_modules="all-linear"))
    yield with_many_modules(
        "The same with LoRA on every linear layer", lora, lambda _: lora(tokens, labels=tokens).loss
    )


def on_two_ranks():
    dist.init_process_group("gloo")
    nets = [network() for _ in range(3)]
    for module in (*nets[2], nets[2]):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    policy = ModuleWrapPolicy([nn.Sequential])
    models = {
        "DDP": nn.parallel.DistributedDataParallel(nets[0]),
        "FSDP1": FullyShardedDataParallel(nets[1], device_id=torch.device("cpu"), auto_wrap_policy=policy),
        "FSDP2": nets[2],
    }
    return [
        decorated(f"{name}, 2 ranks", model, net, 0.1, 150)
        for (name, model), net in zip(models.items(), nets, strict=True)
    ]


def main():
    torch.set_num_threads(1)
    logging.getLogger("autobatch").setLevel(logging.ERROR)
    if "RANK" in os.environ:
        rows = on_two_ranks()
    else:
        rows = [decorated("train_step", net := network(), net, 0.02, 1000)]
        net.register_buffer("table", torch.zeros(2**24))
        rows += [decorated("with a buffer of 64 MiB", net, net, 0.02, 500), under_lightning(0.02, 600)]
    if os.environ.get("RANK", "0") == "0":
        print(hardware())
        print_table(rows)
    if "RANK" not in os.environ:
        print_table(list(large_models()))


if __name__ == "__main__":
    main()
