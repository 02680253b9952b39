"""Writes XLA's HLO, keeping to the operators that are known to work on Inferentia2."""
