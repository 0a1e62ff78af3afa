"""One batch in a run is eight times as long as the rest and runs out of memory. The weights come out the same."""

import copy
import logging

import torch
from torch import nn

import autobatch
import autobatch.testing

logging.basicConfig(level=logging.INFO, format="%(message)s")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8))
reference = copy.deepcopy(model)
batches = [torch.randn(32, 256 if index == 10 else 32, 8) for index in range(20)]


@autobatch.train_step(model, torch.optim.SGD(model.parameters(), lr=0.1))
def step(batch):
    return (model(batch) - batch).square().mean()


with autobatch.testing.memory_limit("16MiB"):  # plays a small device
    for batch in batches:
        step(batch)

optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
for batch in batches:
    (reference(batch) - batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

difference = max((a - b).abs().max() for a, b in zip(model.parameters(), reference.parameters(), strict=True))
print(step.stats)
print(f"largest difference from a run with enough memory: {difference:.1e}")
