"""Finding a batch size before training."""
