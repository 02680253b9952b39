"""`logitpack surprisal`: a tidy table with a line for each word or region."""

from typing import TYPE_CHECKING, Annotated

import typer

from logitpack.cli.file_options import (
    BatchRows,
    Output,
    OutputKey,
    Overwrite,
    Resume,
    SkipInvalid,
    file_flags,
    output_flag,
)
from logitpack.cli.jobs import run_job
from logitpack.cli.options import LoadOptions, ModelArgument, load_flags
from logitpack.jobs.task import BATCH_ROWS

if TYPE_CHECKING:
    from logitpack.jobs.reading.source import Source

app = typer.Typer()


@app.command()
@load_flags()
@file_flags("region_columns", documents_only=True)
def surprisal(
    *,
    name: ModelArgument,
    source: "Source",
    load_options: LoadOptions,
    output: Output = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    output_key: OutputKey = "surprisal",
    bits: Annotated[bool, output_flag("Give bits in place of nats.", "--bits")] = False,
    bow_correction: Annotated[
        bool, typer.Option("--bow-correction", help="Charge the end of each word to that word.")
    ] = False,
    skip_invalid: SkipInvalid = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Measure the surprisal of each word, or of each of your own regions, as a tidy CSV table."""
    from logitpack.jobs.tasks.surprisal import Surprisals
    from logitpack.jobs.writing.destination import Destination

    task = Surprisals(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        bits=bits,
        bow_correction=bow_correction,
    )
    destination = Destination(output, source, resume=resume, overwrite=overwrite, streams_csv=True)
    run_job(task, source, destination, name, load_options)
