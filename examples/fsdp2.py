"""FSDP2 with the search and the decorator:  torchrun --standalone --nproc-per-node 2 examples/fsdp2.py"""

import logging
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import autobatch
import autobatch.testing

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
mesh = init_device_mesh("cuda" if has_gpus else "cpu", (int(os.environ["WORLD_SIZE"]),))
logging.basicConfig(level=logging.WARNING, format=f"rank {dist.get_rank()}: %(message)s")

torch.manual_seed(0)
model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(3)))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(4096, 16, 64)
loader = DataLoader(data, sampler=DistributedSampler(data))


@autobatch.train_step(model, optimizer, clip_grad_norm=1.0)
def step(batch):
    batch = batch.to(mesh.device_type)
    return (model(batch) - batch.flip(1)).square().mean()


batch_size = autobatch.find_batch_size(model, loader, step=step, memory_limit="512MiB" if has_gpus else "96MiB")

# The last rank alone runs out of memory, in the backward pass of its fourth step.
is_last = dist.get_rank() == dist.get_world_size() - 1
with autobatch.testing.inject_oom(model[1] if is_last else nn.Identity(), phase="backward", after=3):
    for _, batch in zip(range(6), autobatch.resize_loader(loader, batch_size), strict=False):
        loss = step(batch)
        if dist.get_rank() == 0:
            print(f"batch size {batch_size}, micro-batch size {step.micro_batch_size}, loss {loss:.3f}")

print(f"rank {dist.get_rank()}: {step.stats}")
dist.destroy_process_group()
