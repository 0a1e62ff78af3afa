"""Small models with data, and plain training to compare the library with."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

MiB = 2**20


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell(16, 48, num_layers=2, batch_first=True), nn.Linear(48, 10)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


class Bottleneck(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width // 2, 1),
            nn.BatchNorm2d(width // 2),
            nn.ReLU(),
            nn.Conv2d(width // 2, width, 3, padding=1),
        )

    def forward(self, x):
        return F.relu(x + self.body(x))


def conv_net():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        Bottleneck(16),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.Sequential(nn.Embedding(10, 32), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(24 * 32, 10))


def heavy_mlp():
    return nn.Sequential(nn.Linear(64, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 10))


def contrastive_loss(output, _):
    similarity = output @ output.T
    return F.cross_entropy(similarity, torch.arange(len(output), device=output.device))


@dataclass
class Workload:
    model: nn.Module
    dataset: Dataset
    loss_fn: Callable = F.cross_entropy
    collate_fn: Callable | None = None

    def loader(self, batch_size=4, **options):
        return DataLoader(self.dataset, batch_size, collate_fn=self.collate_fn, **options)

    def loss(self, batch):
        device = next(self.model.parameters()).device
        if self.loss_fn is None:
            return self.model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        return self.loss_fn(self.model(batch[0].to(device)), batch[1].to(device))

    def train(self, batch_size, steps=2):
        """Plain training from a fresh AdamW, on the first rows again and again."""
        optimizer = torch.optim.AdamW(self.model.parameters())
        try:
            for batch in DataLoader(
                self.dataset, batch_sampler=[range(batch_size)] * steps, collate_fn=self.collate_fn
            ):
                self.loss(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        finally:
            self.model.zero_grad()


def _classified(model, inputs, loss_fn=F.cross_entropy):
    return Workload(model, TensorDataset(inputs, torch.randint(10, (len(inputs),))), loss_fn)


# For each: how to build it, and the memory that it gets beyond what the process already holds.
SMALL = {
    "conv": (lambda: _classified(conv_net(), torch.randn(2000, 3, 16, 16)), 24 * MiB),
    "transformer": (lambda: _classified(transformer(), torch.randint(10, (4000, 24))), 32 * MiB),
    "lstm": (lambda: _classified(Recurrent(nn.LSTM), torch.randn(4000, 20, 16)), 24 * MiB),
    "gru": (lambda: _classified(Recurrent(nn.GRU), torch.randn(4000, 20, 16)), 24 * MiB),
    "heavy-mlp": (lambda: _classified(heavy_mlp(), torch.randn(8000, 64)), 16 * MiB),
    "contrastive": (lambda: _classified(nn.Linear(16, 8), torch.randn(8000, 16), contrastive_loss), 16 * MiB),
}


def largest_passing(passes, ceiling):
    """Ground truth by doubling, then bisection."""
    low, high = 0, 2
    while high <= ceiling and passes(high):
        low, high = high, high * 2
    high = min(high, ceiling + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low


def survives(work, *args):
    try:
        work(*args)
    except RuntimeError as error:
        if "out of memory" not in str(error) and "allocate memory" not in str(error) and "primitive" not in str(error):
            raise
        return False
    return True


class SampleCounter:
    """Counts the samples that complete a forward pass."""

    def __init__(self, model):
        self.samples = 0
        self.hook = model.register_forward_hook(self._count)

    def _count(self, module, args, output):
        self.samples += len(output if isinstance(output, torch.Tensor) else output.logits)


class Tokens(Dataset):
    def __init__(self, length, count=100_000):
        self.row, self.count = torch.randint(5, 500, (length,)), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"input_ids": self.row, "labels": self.row}


class Images(Dataset):
    def __init__(self, side):
        self.image = torch.randn(3, side, side)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.image, index % 10


def language_model(name, length, device="cpu", **config):
    import transformers

    kind = transformers.AutoModelForSeq2SeqLM if name in ("bart", "t5") else transformers.AutoModelForCausalLM
    with torch.device(device):
        model = kind.from_config(transformers.AutoConfig.for_model(name, **config))
    return Workload(model.train(), Tokens(length), loss_fn=None)


def attack_on(model):
    def attack(batch):
        inputs = batch.to(next(model.parameters()).device).clone().requires_grad_()
        optimizer = torch.optim.LBFGS([inputs], max_iter=2, history_size=1, tolerance_grad=-1, tolerance_change=-1)

        def closure():
            optimizer.zero_grad()
            loss = model(*[inputs] * (1 + isinstance(model, nn.Transformer))).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)

    return attack


def _on_gpu(*layers):
    return Workload(nn.Sequential(*layers).cuda(), Images(32))


# For each: how to build it, and the size of the card that it is meant for.
ON_GPU = {
    "gpt2": (lambda: language_model("gpt2", 256, "cuda", n_layer=2), 16 * 1024 * MiB),
    "opt": (lambda: language_model("opt", 128, "cuda", num_hidden_layers=2), 16 * 1024 * MiB),
    "conv": (lambda: _on_gpu(nn.Conv2d(3, 256, 3), Bottleneck(256), nn.Flatten(), nn.LazyLinear(10)), 4096 * MiB),
    "heavy-mlp": (
        lambda: _on_gpu(nn.Flatten(), *(nn.Sequential(nn.Linear(3072, 3072), nn.ReLU()) for _ in range(8))),
        5120 * MiB,
    ),
}
