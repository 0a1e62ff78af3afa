"""The operators by which torch seeds cuDNN's dropout, replayed on the CPU, since the dry GPU has no cuDNN."""

import types

import pytest
import torch
from torch import nn

import autobatch
from autobatch.state.rng import RandomGenerators
from autobatch.strategies import recompute
from autobatch.testing import inject_oom
from tests.strategies import kinds


def with_seeding(rnn, x):
    if globals().pop("is_due", False):
        seed = torch.empty((), dtype=torch.int64).random_().item()
        torch._cudnn_init_dropout_state(0.5, True, seed, dtype=torch.uint8, device="cpu")
    return rnn(x)[0]


@pytest.fixture
def seeds(monkeypatch):
    """As on a GPU, the first call after a generator has been set draws a seed, from inside torch."""
    drawn, namespace, save = [], {"__name__": "torch.stand_in", "torch": torch}, RandomGenerators.save

    def make_due(*_):
        namespace["is_due"] = True

    def save_and_make_due_on_restoring(generators):
        restore = save(generators)
        return lambda: make_due(restore())

    monkeypatch.setattr(torch, "with_seeding", types.FunctionType(with_seeding.__code__, namespace), raising=False)
    monkeypatch.setattr(RandomGenerators, "save", save_and_make_due_on_restoring)
    monkeypatch.setattr(recompute, "reseed_cudnn", make_due)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_cudnn_init_dropout_state", lambda *given, **_: drawn.append(given[2]) or torch.empty(8), "CPU")
    yield drawn
    library._destroy()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(16, 16, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return torch.with_seeding(self.rnn, x)


@pytest.mark.parametrize(("loss", "strategy"), [(kinds.mean, "accumulate"), (kinds.contrastive, "chunk")])
def test_a_seed_is_no_reason_to_give_up_a_strategy(seeds, loss, strategy):
    model = kinds.Net(Recurrent)
    del model.blocks[2:]
    step = autobatch.train_step(model)(lambda batch: loss(model, batch))
    with inject_oom(model.blocks[0].rnn, above=12) as fault:
        step(kinds.batch_of())
    assert fault.fired
    assert len(set(seeds)) > 1
    assert (step.strategy, step.stats.inexact_steps) == (strategy, 0)
