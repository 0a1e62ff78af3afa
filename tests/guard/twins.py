"""A guarded model beside an identical one that is trained by hand."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from tests.checks import oom


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


def batch_of(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 5, generator=generator), torch.randint(3, (rows,), generator=generator)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class Twins:
    """`limit` makes the guarded loss fail above that many rows. `sizes` lists the rows of every call."""

    def __init__(
        self, model=None, loss=classify, optimizer=lambda ps: torch.optim.SGD(ps, 0.1, 0.9), limit=None, **options
    ):
        self.model = model or mlp()
        self.plain = copy.deepcopy(self.model)
        self.optimizer, self.plain_optimizer = (
            optimizer and optimizer(m.parameters()) for m in (self.model, self.plain)
        )
        self.loss, self.limit, self.sizes, self.clip = loss, limit, [], options.get("clip_grad_norm")
        self.step = autobatch.train_step(self.model, self.optimizer, **options)(self._limited_loss)

    def _limited_loss(self, batch):
        self.sizes.append(len(next(iter(batch.values())) if hasattr(batch, "values") else batch[0]))
        loss = self.loss(self.model, batch)
        if self.limit is not None and self.sizes[-1] > self.limit:
            raise oom()
        return loss

    def plain_step(self, batch):
        loss = self.loss(self.plain, batch)
        loss.backward()
        if self.clip:
            nn.utils.clip_grad_norm_(self.plain.parameters(), self.clip)
        if self.plain_optimizer:
            self.plain_optimizer.step()
            self.plain_optimizer.zero_grad()
        return loss.detach()
