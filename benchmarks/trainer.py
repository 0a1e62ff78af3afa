"""`attach` beside `auto_find_batch_size` when the longest batch comes late, and what grouping by length gains.

tests/rigs/with-referee python -m benchmarks.trainer
"""

import logging
import time
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from unittest import mock

import torch
import transformers
from torch.utils.data import SequentialSampler

from autobatch.data import micro_batches
from autobatch.transformers import attach
from benchmarks.tables import hardware, print_table
from tests.checks import weights
from tests.texts import VOCABULARY, paragraphs, tokenizer
from tests.trainers.runs import OPTIONS, capacity_above
from tests.workloads import MiB, language_model


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)


def train(rows, room=None, use=lambda trainer: None, **options):
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, updates = language_model("llama", 1, vocab_size=VOCABULARY, **sizes).model, []
    options = {
        **OPTIONS,
        "max_steps": -1,
        "num_train_epochs": 1,
        "learning_rate": 0.05,
        "logging_steps": 1000,
        **options,
    }
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    trainer, start = InOrder(model, transformers.TrainingArguments(**options), collator, rows), weights(model)
    trainer.create_optimizer().register_step_post_hook(lambda *_: updates.append(1))
    use(trainer)
    with capacity_above(room) if room else nullcontext(), redirect_stdout(StringIO()):
        began = time.perf_counter()
        trainer.train()
    moved = torch.cat([(after - before).flatten() for after, before in zip(weights(model), start, strict=True)])
    return {"seconds": time.perf_counter() - began, "updates": len(updates), "moved": moved, "trainer": trainer}


def row_for(name, run, plain):
    return {
        "run": name,
        "updates made": run["updates"],
        "steps reported": run["trainer"].state.global_step,
        "last batch size": run["trainer"]._train_batch_size,
        "change of the weights, off by": f"{float((run['moved'] - plain['moved']).norm() / plain['moved'].norm()):.1e}",
        "seconds": round(run["seconds"], 1),
    }


def main():
    torch.set_num_threads(1)
    logging.getLogger("autobatch").setLevel(logging.ERROR)
    rows = [
        tokenizer()(text, truncation=True, max_length=256, return_token_type_ids=False) for text in paragraphs()[:640]
    ]
    late = [
        {key: value[: None if index >= 560 else 64] for key, value in row.items()} for index, row in enumerate(rows)
    ]
    train(late[:32])
    plain = train(late)
    runs = {
        "enough memory": plain,
        "attach": train(late, 48 * MiB, attach),
        "auto_find_batch_size": train(late, 48 * MiB, auto_find_batch_size=True),
    }
    print(hardware())
    print_table([row_for(name, run, plain) for name, run in runs.items()])
    options = {"room": 48 * MiB, "use": attach, "per_device_train_batch_size": 64}
    grouped = train(rows, **options)
    with mock.patch.object(micro_batches, "lengths_of", lambda _: None):
        in_order = train(rows, **options)
    print_table(
        [row_for(name, run, in_order) for name, run in (("split in order", in_order), ("grouped by length", grouped))]
    )


if __name__ == "__main__":
    main()
