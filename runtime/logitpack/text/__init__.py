"""Text in, token ids out, and back. Only this layer knows strings."""
