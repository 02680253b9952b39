"""`logitpack eval`: lm-eval's own command line. Its 0.4.13 does not find us by entry point."""

import sys
from importlib import import_module

import typer

from logitpack.errors import import_extra

app = typer.Typer()


@app.command(
    "eval",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def evaluate(context: typer.Context) -> None:
    """Run lm-eval, with --model logitpack available."""
    harness = import_extra("lm_eval.__main__", "eval", "logitpack eval")
    if not {"-h", "--help"} & set(context.args):
        import_module("logitpack.integrations.lm_eval")
    own, sys.argv = sys.argv, ["logitpack eval", *context.args]
    try:
        harness.cli_evaluate()
    finally:
        sys.argv = own
