"""Recognising an out-of-memory error, and cleaning up after it."""
