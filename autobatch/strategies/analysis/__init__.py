"""The analysis, which runs a step on a few rows to see where rows meet, and so which strategies are exact."""
