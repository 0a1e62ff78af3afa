"""Real text of long-tailed lengths, from Python's own manual, and a real tokenizer trained on it."""

import functools
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 500


@functools.cache
def paragraphs():
    return [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n") if text.strip()]


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel()
    pieces.train_from_iterator(
        paragraphs(), trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<pad>"], show_progress=False)
    )
    return PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="<pad>")


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def token_model(width=64):
    return nn.Sequential(nn.Embedding(VOCABULARY, width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))


def tokens(length):
    return torch.ones(length, dtype=torch.int64)
