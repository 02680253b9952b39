"""`logitpack score`: each row of a file, with its score added."""

from typing import TYPE_CHECKING, Annotated

import typer

from logitpack.cli.file_options import (
    BatchRows,
    BosPerWindow,
    Output,
    OutputKey,
    Overwrite,
    Resume,
    SkipInvalid,
    file_flags,
    output_flag,
)
from logitpack.cli.jobs import loaded, run_job
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.cli.progress import run_with_progress
from logitpack.errors import InputError
from logitpack.jobs.task import BATCH_ROWS

if TYPE_CHECKING:
    from logitpack.jobs.reading.source import Source

app = typer.Typer()


@app.command()
@load_flags()
@file_flags("chat_template_kwargs", "messages_column", "chosen_column", "rejected_column", "labels")
def score(
    *,
    name: ModelArgument,
    source: "Source",
    load_options: LoadKeywords,
    output: Output = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    table: Annotated[bool, output_flag("Print a table in place of JSON Lines.", "--table")] = False,
    output_key: OutputKey = "score",
    tokens: Annotated[
        bool, output_flag("Add each token and its log-probability.", "--tokens")
    ] = False,
    top_logprobs: Annotated[
        int, output_flag("Add the K likeliest tokens at each position.", metavar="K", min=0)
    ] = 0,
    entropy: Annotated[bool, output_flag("Add the entropy at each position.", "--entropy")] = False,
    add_eos: Annotated[
        bool | None,
        typer.Option(
            help="Score an EOS after each reply of text. By default only pairs of replies do."
        ),
    ] = None,
    skip_invalid: SkipInvalid = False,
    bos_per_window: BosPerWindow = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Score each row of a file: a continuation, choices, a pair of replies, a chat or a text."""
    from logitpack.jobs.job import Job
    from logitpack.jobs.tasks.choosing import Choosing
    from logitpack.jobs.tasks.scoring import Scoring
    from logitpack.jobs.writing.destination import Destination
    from logitpack.jobs.writing.table import print_table

    task = Scoring(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        tokens=tokens,
        top_logprobs=top_logprobs,
        entropy=entropy,
        bos_per_window=bos_per_window,
        add_eos=add_eos,
    )
    if labels := source.columns.labels:
        task = Choosing(**vars(task), labels=labels, join=source.columns.join)
    if table and (str(output or "-") != "-" or task.is_per_token):
        raise InputError("--table prints a line per text; leave out -o and the per-token flags")
    destination = Destination(output, source, resume=resume, overwrite=overwrite)
    if not table:
        run_job(task, source, destination, name, load_options)
        return
    job = Job(source, task)
    with loaded(job, name, load_options) as model:
        if model.labels:
            raise InputError("--table shows log-probabilities, which a classifier lacks; omit it")
        print_table(run_with_progress(job, model), task, model)
