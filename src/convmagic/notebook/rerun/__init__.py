"""Running the cells again: which cells, whether they endanger a file, and how far they have come."""
