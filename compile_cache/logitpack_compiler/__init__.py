"""Compiles PyTorch modules ahead of time: module -> HLO -> binary -> store."""
