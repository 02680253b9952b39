"""The command that makes a model to measure."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks.commands import options


def draw(
    kind: Annotated[str, typer.Argument(help="1b, wide, experts or hybrid.")],
    folder: Annotated[Path, typer.Argument(help="A new folder, to give to --model.")],
    tokenizer: options.Model = options.MODEL,
) -> None:
    """Save a model with random weights.

    `1b` has the shape of Llama-3.2-1B, and `wide` has six of its layers. `experts` and `hybrid`
    have about 500M parameters, with experts or with gated DeltaNet.
    """
    from benchmarks.random_models import KINDS, save

    options.among("kind", [kind], KINDS)
    typer.echo(f"Saved {save(kind, folder, tokenizer):,} parameters in {folder}")
