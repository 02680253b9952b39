"""Drives a back end through a call: ids in, results out."""
