"""Thin adapters between the public API and other tools."""
