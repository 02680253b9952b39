"""Scoring files: rows are read, scored a batch at a time, and written in the order they came."""

# Larger batches share more prefixes, but take more memory and lose more work to a kill.
BATCH_ROWS = 8192
