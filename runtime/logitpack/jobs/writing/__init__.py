"""Where scored rows go: a stream, a table, a file that survives a kill, or a web page."""
