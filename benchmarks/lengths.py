"""Real tokens a second on long-tailed text: the budget sampler against the fixed worst-case size.

tests/rigs/with-referee python -m benchmarks.lengths
"""

import gc
import time

import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling

import autobatch
from benchmarks.tables import hardware, print_table
from tests.rigs import referee
from tests.texts import VOCABULARY, paragraphs, tokenizer
from tests.workloads import MiB, language_model

torch.set_num_threads(1)
torch.manual_seed(0)
rows = [tokenizer()(text, truncation=True, max_length=512) for text in paragraphs()[:1500]]
collate = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
work = language_model("gpt2", 1, n_layer=2, n_embd=64, n_head=2, vocab_size=VOCABULARY, attn_pdrop=0)
optimizer = torch.optim.AdamW(work.model.parameters())
loader = DataLoader(rows, shuffle=True, collate_fn=collate)


def epoch(name, batches):
    refused, began, real, padded = referee.refused(), time.perf_counter(), 0, 0
    for batch in batches:
        work.loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        real, padded = real + int(batch["attention_mask"].sum()), padded + batch["attention_mask"].numel()
    return {
        "batches": name,
        "steps": len(batches),
        "padding": f"{1 - real / padded:.0%}",
        "real tokens a second": round(real / (time.perf_counter() - began)),
        "out-of-memory errors": referee.refused() - refused,
    }


gc.collect()
with referee.capacity(limit := referee.live() + 160 * MiB):
    batch_size = autobatch.find_batch_size(work.model, loader, optimizer=optimizer, memory_limit=limit)
    sampler = autobatch.budget_sampler(work.model, loader, optimizer=optimizer, memory_limit=limit)
    print(hardware())
    print_table(
        [
            epoch(f"fixed size of {batch_size}", autobatch.resize_loader(loader, batch_size)),
            epoch("budget_sampler", DataLoader(rows, batch_sampler=sampler, collate_fn=collate)),
        ]
    )
