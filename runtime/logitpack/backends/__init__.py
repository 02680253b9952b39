"""Runs packs. Only this layer knows devices."""
