"""Decides which tokens run together. Deals in integers only."""
