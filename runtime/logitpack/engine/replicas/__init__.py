"""Data parallelism: copies of a model, each in a process of its own."""
