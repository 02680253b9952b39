"""The work behind the commands `plan`, `selftest` and `tune`."""
