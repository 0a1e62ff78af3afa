"""What the search and the guard both do after a failure."""
