"""The shared layers of every family, written for one tensor-parallel rank."""
