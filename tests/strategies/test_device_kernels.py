"""The strategies on layers for which a GPU has kernels of its own. The CPU's runs show that the checks can pass."""

import copy
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.state.rng import default_generator_of
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, logged, seed_everything
from tests.rigs import card
from tests.strategies import kinds

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]),
    pytest.mark.parametrize("has_autocast", [False, True]),
]


@pytest.fixture(autouse=True)
def supported_cpu_kernels(has_autocast, monkeypatch):
    """Under autocast, torch picks oneDNN's bfloat16 LSTM even on a CPU that cannot run it."""
    if has_autocast and not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(16, 16, batch_first=True, **options)

    def forward(self, x):
        return self.rnn(x)[0]


class Mixed(nn.Module):
    """Attention, both kinds of recurrence, a convolution and the normalizations."""

    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(
            nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True),
            Recurrent(nn.LSTM),
            nn.RMSNorm(16),
            Recurrent(nn.GRU),
            nn.Conv1d(kinds.TOKENS, kinds.TOKENS, 3, padding=1),
            nn.GroupNorm(2, kinds.TOKENS),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        return x + self.body(x)


def twins(device, dropout):
    model = kinds.Net(lambda: Mixed(dropout))
    del model.blocks[2:]
    return copy.deepcopy(model).to(device), model.to(device)


def batch_on(device):
    return {name: tensor.to(device) for name, tensor in kinds.batch_of().items()}


def assert_same_gradients(model, plain, has_autocast):
    if not card.IS_DRY:  # cuDNN computes in TF32, and adds in no fixed order
        assert_within_rounding(gradients(model), gradients(plain), 5e-2 if has_autocast else 5e-3)


@pytest.mark.parametrize(("loss", "strategy"), [(kinds.ignored_labels, "accumulate"), (kinds.contrastive, "chunk")])
def test_a_split_gives_the_whole_batchs_gradient(device, has_autocast, loss, strategy):
    (plain, model), batch = twins(device, dropout=0.0), batch_on(device)
    loss = torch.autocast(device, torch.bfloat16, enabled=has_autocast)(loss)
    loss(plain, batch).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))
    with inject_oom(model.blocks[0], above=12) as fault, logged() as log:
        step(batch)
    assert fault.fired
    assert step.strategy == strategy, log
    assert_same_gradients(model, plain, has_autocast)


@pytest.mark.parametrize("failures", [1, 2])
def test_a_recomputation_sees_the_same_dropout_masks(device, has_autocast, failures):
    """After a second failure, the layers inside each block are checkpointed too."""
    (plain, model), batch = twins(device, dropout=0.5), batch_on(device)
    loss = torch.autocast(device, torch.bfloat16, enabled=has_autocast)(kinds.mean)
    seed_everything(1)
    loss(plain, batch).backward()
    step = autobatch.train_step(model, exact=True)(lambda unsplittable: loss(model, vars(unsplittable)))
    seed_everything(1)
    with (
        inject_oom(model.blocks[0], phase="backward", times=failures) as fault,
        logged() as log,
    ):
        step(SimpleNamespace(**batch))
    assert fault.fired
    assert step.strategy == "checkpoint", log
    assert_same_gradients(model, plain, has_autocast)


class Moves(nn.Dropout):
    """Takes its input wherever that is."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return super().forward(x.to(self.scale.device) * self.scale)


@pytest.mark.parametrize("route", ["strategy", "by hand"])
@pytest.mark.parametrize("layer", ["between recurrent layers", "after a move from the host"])
def test_masks_that_torchs_own_checkpoint_loses_are_drawn_again(device, has_autocast, layer, route):
    def block():
        first = Moves() if "host" in layer else Recurrent(nn.GRU, num_layers=2, dropout=0.5)
        return nn.Sequential(first, nn.Linear(16, 16))

    blocks = nn.ModuleList(block() for _ in range(2)).to(device)
    seen = SimpleQueue()  # a recomputation leaves no trace in a list
    batch = SimpleNamespace(x=torch.randn(8, 5, 16).to("cpu" if "host" in layer else device))

    @blocks[1][1].register_forward_pre_hook
    def record(_, inputs):
        seen.put((inputs[0].detach(), default_generator_of(inputs[0].device).get_state()))

    @torch.autocast(device, torch.bfloat16, enabled=has_autocast)
    def loss(batch):
        return sum(each(batch.x).square().mean() for each in blocks)

    if route == "strategy":
        step = autobatch.train_step(blocks, exact=True)(loss)
        with inject_oom(blocks[0]) as fault:
            step(batch)
        assert (fault.fired, step.strategy) == (1, "checkpoint")
    else:
        autobatch.checkpoint_activations(blocks)
        loss(batch).backward()
    *_, (forwards_input, state), (_, state_again) = (seen.get() for _ in range(seen.qsize()))
    assert_identical(state_again, state)
    plain = copy.deepcopy(blocks[1][1])
    with torch.autocast(device, torch.bfloat16, enabled=has_autocast):
        expected = plain(forwards_input).square().mean()
    expected.backward()
    assert_same_gradients(blocks[1][1], plain, has_autocast)
