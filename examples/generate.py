"""Batch generation with a pretrained model that runs out of memory above three prompts.

python examples/generate.py

Micro-batches end at different lengths. They are padded with the model's pad token, as one batch would have been.
"""

from transformers import AutoModelForCausalLM, AutoTokenizer

import autobatch
from autobatch.testing import inject_oom

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model.generation_config.pad_token_id = tokenizer.pad_token_id


def complete(batch):
    return model.generate(**batch, max_new_tokens=6, do_sample=False, eos_token_id=tokenizer.encode("."))


prompts = [
    "The capital of France is",
    "Thank you very",
    "One, two, three,",
    "It was a dark and",
    "She opened the",
    "We",
]
batch, guarded = tokenizer(prompts, padding=True, return_tensors="pt"), autobatch.infer_step(model)(complete)
with inject_oom(model.lm_head, above=3):  # stands in for a small GPU
    sequences = guarded(batch)
print(*map(repr, tokenizer.batch_decode(sequences, skip_special_tokens=True)), sep="\n")
is_same = sequences.equal(complete(batch))
print(f"By {guarded.strategy}, {guarded.micro_batch_size} at a time. Same as one batch: {is_same}")
