"""Checks each binary against the CPU before its results are used, and replaces a wrong one."""
