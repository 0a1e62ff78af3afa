"""`attach`, for the Hugging Face `Trainer` and the trainers that are built on it."""

from autobatch.integrations.transformers.attachment import attach

__all__ = ["attach"]
