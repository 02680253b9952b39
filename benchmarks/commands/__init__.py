"""The command line. Reports go to standard output, and progress to standard error."""

import logging
import os
import sys

import typer

from benchmarks.commands import agent, cpu, dpo, files, models, parts, preferences, races
from logitpack.errors import Error

_COMMANDS = (
    races.compare,
    races.logits,
    races.chart,
    cpu.cpu,
    cpu.gguf,
    cpu.rounding,
    parts.estimate,
    parts.padding,
    parts.scheduler,
    parts.host,
    parts.sampling,
    parts.startup,
    models.draw,
    agent.agent,
    preferences.preferences,
    dpo.dpo,
    files.files,
    files.shards,
)

app = typer.Typer(
    help="Measure logitpack beside its peers. Without a command, `compare` runs.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in _COMMANDS:
    app.command()(command)


def main(arguments: list[str]) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # a local task needs no network
    logger = logging.getLogger("benchmarks")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    if not arguments or arguments[0] not in ("--help", *(each.__name__ for each in _COMMANDS)):
        arguments = ["compare", *arguments]
    try:
        app(arguments, prog_name="python -m benchmarks")
    except (Error, OSError) as error:
        sys.exit(f"benchmarks: {error}")
