"""Tunes the contenders, runs them in turns, checks their answers and reports."""
