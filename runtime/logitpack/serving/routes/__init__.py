"""One module for each protocol. Each has a `router`."""
