"""Saving what a step changes, and putting it back."""
