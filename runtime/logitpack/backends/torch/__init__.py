"""The `torch` back end: the same modules and packs, run directly, with padding left out."""
