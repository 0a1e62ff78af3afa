"""Fine-tune pretrained DistilGPT-2 with LoRA under a memory limit that its batches do not fit in."""

import tempfile
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from autobatch.transformers import attach

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

paragraphs = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n") if len(text) > 100]
dataset = [tokenizer(paragraph, truncation=True, max_length=48) for paragraph in paragraphs]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=16, max_steps=3, learning_rate=1e-3, logging_steps=1, disable_tqdm=True
    )
    trainer = Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), dataset)
    handle = attach(trainer, memory_limit="700MiB")
    trainer.train()
print(handle.stats)
