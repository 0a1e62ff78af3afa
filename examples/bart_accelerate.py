"""A small BART learns to restore sentences of Python's manual, and survives a late failure on one rank.

torchrun --standalone --nproc-per-node 2 examples/bart_accelerate.py
"""

import logging
import os
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BartConfig, BartForConditionalGeneration

import autobatch
import autobatch.testing

accelerator = Accelerator(cpu=torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]))
logging.basicConfig(level=logging.WARNING, format=f"rank {accelerator.process_index}: %(message)s")
torch.manual_seed(0)

sentences = [" ".join(text.split()) for topic in topics.values() for text in topic.split(". ")]
dataset = [torch.tensor(list(sentence.encode())) for sentence in sentences if 20 < len(sentence) < 120]


def collate(rows):
    inputs = pad_sequence([row[row != ord("e")] for row in rows], batch_first=True, padding_value=1)
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": inputs, "attention_mask": inputs != 1, "labels": labels}


sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
bart = BartForConditionalGeneration(BartConfig(vocab_size=256, d_model=64, **sizes, **heads))
model, optimizer = accelerator.prepare(bart, torch.optim.AdamW(bart.parameters(), lr=2e-3))

loader = DataLoader(dataset, shuffle=True, collate_fn=collate)
limit = "64MiB" if accelerator.device.type == "cpu" else "256MiB"
batch_size = autobatch.find_batch_size(model, loader, optimizer=optimizer, memory_limit=limit)
loader = accelerator.prepare(autobatch.resize_loader(loader, batch_size))


@autobatch.train_step(model, optimizer, clip_grad_norm=1.0)
def step(batch):
    return model(**batch).loss


failing = bart.model.decoder if accelerator.is_last_process else torch.nn.Identity()
with autobatch.testing.inject_oom(failing, after=8):
    for _, batch in zip(range(12), loader, strict=False):
        loss = step(batch)
        accelerator.print(f"{tuple(batch['labels'].shape)} labels, {step.micro_batch_size} at once, loss {loss:.3f}")

print(f"rank {accelerator.process_index}: {step.stats}")
accelerator.end_training()
