"""The Lightning callback on scikit-learn's handwritten digits."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from autobatch.lightning import AutoBatch


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 128, 3, padding=1), nn.GELU(), nn.Flatten(), nn.Linear(128 * 64, 10))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        # This count is right, because AutoBatch calls configure_optimizers again once it has the size.
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


lightning.seed_everything(0)
digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16, torch.tensor(digits.target)
train, validation = TensorDataset(images[:1500], labels[:1500]), TensorDataset(images[1500:], labels[1500:])

callback = AutoBatch(memory_limit="16MiB")
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=4, callbacks=[callback], logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(), DataLoader(train, shuffle=True), DataLoader(validation, 64))
print(callback.report)
print(f"\naccuracy {trainer.callback_metrics['accuracy']:.0%}")
