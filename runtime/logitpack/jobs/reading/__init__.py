"""Files as people have them, read as a stream of rows."""
