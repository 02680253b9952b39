"""The `logitpack` command. Results go to standard output, and all else to standard error."""

import atexit
import gc
import logging
import os
import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer

from logitpack.cli import device_commands, file_commands, model_commands
from logitpack.errors import Error

_INTERRUPTED = 130  # Shells give this status to a program that Ctrl-C has ended.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Score text with language models, exactly and fast.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_global_options)
    # These import torch and other large libraries only when a command runs, so `--help` is quick.
    for commands in (file_commands, model_commands, device_commands):
        app.add_typer(commands.app)
    app.add_typer(device_commands.cache_app)
    return app


def main() -> None:
    # Imports make hundreds of thousands of objects. The garbage collector would walk them many
    # times, and again at exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    _show_notes_plainly()
    try:
        build_app()(prog_name="logitpack")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except (Error, OSError) as error:
        sys.exit(f"logitpack: {error}")
    except MemoryError:
        sys.exit("logitpack: the host ran out of memory; try a smaller --max-length or --dtype")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"logitpack {metadata.version('logitpack')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
)


def _global_options(version: Annotated[bool, _VERSION] = False) -> None:
    """Typer reads the flags that come before a command from this signature."""


def _show_notes_plainly() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.formatwarning = lambda message, *_, **__: f"logitpack: warning: {message}\n"
    logger = logging.getLogger("logitpack")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("logitpack: %(message)s"))
    handler.setLevel(logging.INFO)  # `selftest` lowers the logger's level, for its report.
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
