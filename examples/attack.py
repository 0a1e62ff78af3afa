"""An attack with L-BFGS on a large transformer: from under 1,000 rows on a 40 GiB GPU to 4,096.

With no such GPU:  tests/rigs/with-dry-gpu python examples/attack.py
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader

import autobatch

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # recomputation fragments the memory
with torch.device("cuda"):
    model = nn.Transformer(d_model=4096, batch_first=True)
sequences = torch.randn(1, 10, 4096).expand(4096, -1, -1)


def attack(batch):
    inputs = batch.cuda().requires_grad_()
    optimizer = torch.optim.LBFGS([inputs], max_iter=2, history_size=1)

    def closure():
        optimizer.zero_grad()
        loss = -model(inputs, inputs).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)


print(autobatch.tune(model, DataLoader(sequences), step=attack, memory_limit="40GiB"), end="\n\n")

model.requires_grad_(False)
with autobatch.checkpoint_activations(model):
    torch.cuda.reset_peak_memory_stats()
    attack(sequences)
print(f"Frozen and checkpointed, {len(sequences)} rows take {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB.")
