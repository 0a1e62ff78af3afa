"""Ways to run a step in less memory."""
