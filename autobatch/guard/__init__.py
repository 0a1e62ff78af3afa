"""The guard, which keeps a step alive when memory runs out during training."""
