"""`logitpack score`: each row of a file, with its score added."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import logitpack
from logitpack.cli.file_options import BosPerWindow, SkipInvalid, file_flags
from logitpack.cli.options import LoadOptions, ModelArgument, load_flags
from logitpack.cli.progress import run_with_progress, summarising
from logitpack.errors import InputError
from logitpack.jobs.scoring import BATCH_ROWS, Scoring

if TYPE_CHECKING:
    from logitpack.jobs.reading.source import Source

app = typer.Typer()


def _flag(description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel="Output", **settings)


@app.command()
@load_flags()
@file_flags
def score(
    *,
    name: ModelArgument,
    source: "Source",
    load_options: LoadOptions,
    output: Annotated[
        Path | None,
        _flag("A .jsonl, .jsonl.gz or .parquet file.", "--output", "-o", metavar="OUT"),
    ] = None,
    resume: Annotated[bool, _flag("Go on with OUT from where it stopped.", "--resume")] = False,
    overwrite: Annotated[bool, _flag("Replace OUT if it exists.", "--overwrite")] = False,
    table: Annotated[bool, _flag("Print a table in place of JSON Lines.", "--table")] = False,
    output_key: Annotated[str, _flag("The key that each row gains.", metavar="NAME")] = "score",
    tokens: Annotated[bool, _flag("Add each token and its log-probability.", "--tokens")] = False,
    top_logprobs: Annotated[
        int, _flag("Add the K likeliest tokens at each position.", metavar="K", min=0)
    ] = 0,
    entropy: Annotated[bool, _flag("Add the entropy at each position.", "--entropy")] = False,
    skip_invalid: SkipInvalid = False,
    bos_per_window: BosPerWindow = False,
    batch_rows: Annotated[
        int, typer.Option(help="Rows that are scored and saved together.", metavar="N", min=1)
    ] = BATCH_ROWS,
) -> None:
    """Score each row of a file: a context and its continuation or choices, or a whole text."""
    from logitpack.jobs.job import Job
    from logitpack.jobs.reports import Report
    from logitpack.jobs.writing.jsonl import write_stream
    from logitpack.jobs.writing.output import OutputFile
    from logitpack.jobs.writing.table import print_table

    report = Report(output_key, tokens or entropy or top_logprobs > 0)
    scoring = Scoring(top_logprobs, entropy, bos_per_window, skip_invalid, batch_rows)
    output = None if str(output) == "-" else output
    if table and (output or report.tokens):
        raise InputError("--table prints a line per text; leave out -o and the per-token flags")
    if resume and overwrite:
        raise InputError("pass --resume or --overwrite, not both")
    file = None
    if output is not None and not (output.is_fifo() or output.is_char_device()):
        file = OutputFile(output, source, resume=resume, overwrite=overwrite)
    elif resume:
        raise InputError("--resume needs a file to go on with; name it with -o")

    job = Job(source, scoring, (lambda _: None) if table else report.clash)
    if file is not None:
        file.catch_up(job)
        load_options = file.load_defaults | load_options
    with logitpack.load(name, **load_options) as model, summarising(job, model):
        batches = run_with_progress(job, model)
        if table:
            print_table(batches)
        elif file is not None:
            file.write(job, batches, report, model)
        elif output is not None:
            with output.open("wb") as device:
                write_stream(device, batches, report, model)
        else:
            write_stream(sys.stdout.buffer, batches, report, model)
