"""Token ids in, outputs out. docs/design.md follows a request through these files."""
