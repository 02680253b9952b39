"""The HTTP server behind `logitpack serve`. It needs the `serve` extra."""
