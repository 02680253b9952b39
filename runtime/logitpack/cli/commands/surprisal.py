"""`logitpack surprisal`: a tidy table with a line for each word or region."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from logitpack.cli.file_options import (
    BatchRows,
    OutputKey,
    SkipInvalid,
    file_flags,
    output_flag,
)
from logitpack.cli.jobs import Files, run_job
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.errors import InputError
from logitpack.jobs import BATCH_ROWS

if TYPE_CHECKING:
    from logitpack.jobs.rows import Columns

app = typer.Typer()


def _input_flag(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Input")


@app.command()
@load_flags()
@file_flags("region_columns", documents_only=True)
def surprisal(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    word_column: Annotated[
        str | None, _input_flag("The words, if each row is one word.", "NAME")
    ] = None,
    group_columns: Annotated[
        str | None, _input_flag("With --word-column: the columns that name a text.", "A,B,...")
    ] = None,
    output_key: OutputKey = "surprisal",
    bits: Annotated[bool, output_flag("Give bits in place of nats.", "--bits")] = False,
    bow_correction: Annotated[
        bool, typer.Option("--bow-correction", help="Charge the end of each word to that word.")
    ] = False,
    skip_invalid: SkipInvalid = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Measure the surprisal of each word, or of each of your own regions, as a tidy CSV table."""
    from logitpack.jobs.surprisal import Surprisals, WordSurprisals

    columns = _columns(files.corpus.columns, word_column, group_columns)
    files = replace(files, corpus=replace(files.corpus, columns=columns))
    task = (Surprisals if word_column is None else WordSurprisals)(
        columns=columns,
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        bits=bits,
        bow_correction=bow_correction,
    )
    run_job(task, files, [(name, load_options)], streams="csv")


def _columns(given: "Columns", word_column: str | None, group_columns: str | None) -> "Columns":
    from logitpack.jobs.surprisal import SentenceColumns, WordColumns

    if word_column is None:
        if group_columns is not None:
            raise InputError("--group-columns is for rows that are words; pass --word-column too")
        return SentenceColumns(**vars(given))
    if given.are_named:
        raise InputError("pass only one of --word-column, --text-column and --region-columns")
    groups = [] if group_columns is None else group_columns.split(",")
    names = tuple(name.strip() for name in (word_column, *groups))
    if not all(names) or len(set(map(str.casefold, names))) < len(names):
        raise InputError(
            f"--word-column and --group-columns take different column names, not {names}"
        )
    return WordColumns(regions=names, documents_only=True)
