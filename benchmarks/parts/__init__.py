"""Measurements of one part at a time: the scheduler, the host, start-up and the inf2 graphs."""
