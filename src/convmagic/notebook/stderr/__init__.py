"""Standard error: keeps XLA's records out of the cell, and reads what a dead kernel left there."""
