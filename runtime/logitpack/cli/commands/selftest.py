"""`logitpack selftest`: what to run first on a new instance."""

import textwrap
from typing import Annotated

import typer

from logitpack.cli.options import LoadKeywords, load_flags

app = typer.Typer()
_COLUMN = 20


@app.command()
@load_flags(without=("dp_degree", "tokenizer", "add_bos"))
def selftest(
    load_options: LoadKeywords,
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A hub id or a folder; else a small random model."),
    ] = None,
) -> None:
    """Check Neuron, or without it XLA, against the CPU. Prints a report to paste into a bug."""
    from logitpack.selftest import run
    from logitpack.selftest.system import survey

    facts, obstacles = survey()
    for name, fact in (facts | {"model": model or "a small random Llama"}).items():
        _print_row(name, fact)
    if obstacles:
        typer.echo("\nMissing for Neuron:")
        typer.echo("\n".join(f"- {obstacle}" for obstacle in obstacles))
    typer.echo()

    failures = 0
    for outcome in run(model, load_options):  # printed as they come, in case the next one hangs
        _print_row(outcome.check, f"{outcome.verdict}: {outcome.detail}")
        failures += outcome.verdict == "FAILED"
    typer.echo(f"\n{failures} failed." if failures else "\nNo check failed.")
    raise typer.Exit(1 if failures else 0)


def _print_row(name: str, text: str) -> None:
    typer.echo(f"{name:{_COLUMN - 1}} {textwrap.indent(text, ' ' * _COLUMN).lstrip()}")
