"""One module per command, each with a Typer named `app`.

All are imported to print `--help`, so they import torch and other large libraries only when run.
"""
