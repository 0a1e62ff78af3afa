"""Find the batch size of a conv net on scikit-learn's handwritten digits, then train at that size."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autobatch

torch.manual_seed(0)
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
labels = torch.tensor(digits.target)
loader = DataLoader(TensorDataset(images[:1500], labels[:1500]), shuffle=True)

model = nn.Sequential(
    nn.Upsample(scale_factor=3),
    *(nn.Conv2d(1, 32, 3), nn.GroupNorm(4, 32), nn.ReLU()),
    *(nn.Conv2d(32, 32, 3, stride=2), nn.GroupNorm(4, 32), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(32 * 10 * 10, 10)),
).to(device)
optimizer = torch.optim.AdamW(model.parameters())

# All of this data would fit on any machine, so the search is given a limit to find.
limit = "64MiB" if device == "cpu" else "256MiB"
report = autobatch.tune(model, loader, loss_fn=F.cross_entropy, optimizer=optimizer, memory_limit=limit, progress=True)
print(report, end="\n\n")
loader = autobatch.resize_loader(loader, report.batch_size)


@autobatch.train_step(model, optimizer)
def step(batch):
    inputs, targets = batch
    return F.cross_entropy(model(inputs.to(device)), targets.to(device))


for epoch in range(1, 7):
    losses = [step(batch) for batch in loader]
    with torch.no_grad():
        accuracy = (model(images[1500:].to(device)).argmax(1).cpu() == labels[1500:]).float().mean()
    print(f"epoch {epoch}: {len(losses)} steps of {loader.batch_size}, loss {losses[-1]:.3f}, accuracy {accuracy:.0%}")
