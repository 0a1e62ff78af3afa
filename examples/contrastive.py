"""Contrastive training on real digits, with a batch that needs several times the memory there is.

python examples/contrastive.py

Every row is compared with every other, so gradient accumulation would change the loss. The step notices, and runs the
encoder in chunks instead. A CPU stands in for a small GPU.
"""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.testing import memory_limit

torch.manual_seed(0)
images = torch.tensor(load_digits().images[:512], dtype=torch.float32)[:, None] / 16
encoder = nn.Sequential(
    *(layer for channels in (1, 48, 48) for layer in (nn.Conv2d(channels, 48, 3, padding=1), nn.GELU())),
    nn.Flatten(),
    nn.Linear(48 * 64, 32),
)


def contrastive_loss(encoder, views):
    first, second = (F.normalize(encoder(view)) for view in views)
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))


batches = [[images + 0.2 * torch.randn_like(images) for _ in range(2)] for _ in range(5)]
plain = copy.deepcopy(encoder)
step = autobatch.train_step(encoder, torch.optim.SGD(encoder.parameters(), 0.02), exact=True)(
    lambda views: contrastive_loss(encoder, views)
)
with memory_limit("20MiB"):  # the whole batch's activations alone take 72 MiB
    for views in batches:
        print(f"loss {step(views):.3f}, by {step.strategy}, {step.micro_batch_size} of {len(images)} rows at a time")

optimizer = torch.optim.SGD(plain.parameters(), 0.02)
for views in batches:
    contrastive_loss(plain, views).backward()
    optimizer.step()
    optimizer.zero_grad()
difference = max((a - b).abs().max().item() for a, b in zip(encoder.parameters(), plain.parameters(), strict=True))
print(f"Largest difference from training with enough memory: {difference:.1e}")
