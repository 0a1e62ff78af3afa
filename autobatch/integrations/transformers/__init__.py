"""The Hugging Face Trainer's integration. Its private names stay in this folder."""
