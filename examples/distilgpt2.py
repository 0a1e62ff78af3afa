"""Find the batch size of pretrained DistilGPT-2 on paragraphs of Python's own manual, then fine-tune at that size."""

from itertools import islice
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import autobatch

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

paragraphs = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n") if len(text) > 100]
dataset = [tokenizer(paragraph, truncation=True, max_length=64) for paragraph in paragraphs]
loader = DataLoader(dataset, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))

report = autobatch.tune(model, loader, optimizer=optimizer, memory_limit="2.25GiB" if device == "cpu" else None)
print(report, end="\n\n")


@autobatch.train_step(model, optimizer, clip_grad_norm=1.0)
def step(batch):
    return model(**batch.to(device)).loss


for batch in islice(autobatch.resize_loader(loader, report.batch_size), 3):
    print(f"{tuple(batch['input_ids'].shape)} tokens, loss {step(batch):.3f}")
