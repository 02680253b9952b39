"""Scoring files: rows are read, scored a batch at a time, and written in the order they came."""
