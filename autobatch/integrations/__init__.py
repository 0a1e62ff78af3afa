"""Training frameworks, each of which supplies its own `Step` to the search and the guard."""
