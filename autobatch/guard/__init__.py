"""Keeping a step alive during training."""
