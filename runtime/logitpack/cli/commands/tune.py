"""`logitpack tune`: find the fastest settings for a model on this device."""

from typing import Annotated

import typer

from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags

app = typer.Typer()


@app.command("tune")
@load_flags(without=("dp_degree", "tokenizer", "add_bos", "device"))
def tune_model(
    model: ModelArgument,
    load_options: LoadKeywords,
    minutes: Annotated[
        float, typer.Option(min=0, help="Start no trial that is likely to end later than this.")
    ] = 60,
    generate: Annotated[bool, typer.Option("--generate", help="Also tune decoding.")] = False,
) -> None:
    """Time pack sizes, layers per graph and compiler flags. Later loads use the fastest."""
    from logitpack.tune import tune

    kept = []
    for trial in tune(model, load_options, 60 * minutes, generate):
        speed = f"{trial.tokens_per_second:,.0f} tokens/s, " if trial.tokens_per_second else ""
        typer.echo(f"{trial.workload} with {trial.setting}: {speed}{trial.verdict}")
        if trial.verdict == "kept":
            kept.append(f"{trial.setting} for {trial.workload}")
    typer.echo(
        f"\nKept for later loads: {'; '.join(kept)}." if kept else "\nNothing beat the defaults."
    )
