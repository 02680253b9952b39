"""`logitpack compare`: how far one model's predictions on a file are from another's."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import logitpack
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
from logitpack.cli.options import LoadKeywords, load_flags
from logitpack.cli.progress import run_with_progress, summarising
from logitpack.cli.tables import print_figures
from logitpack.errors import InputError
from logitpack.jobs.task import BATCH_ROWS, Scored

if TYPE_CHECKING:
    from logitpack.jobs.reading.source import Source

app = typer.Typer()
logger = logging.getLogger("logitpack")

_REMEDY = "--overwrite replaces it"


@app.command()
@load_flags(side="other")
@load_flags(side="base")
@load_flags()
@file_flags("chat_template_kwargs", "messages_column", "chosen_column", "rejected_column", "labels")
def compare(
    *,
    base: Annotated[str, typer.Argument(metavar="BASE", help="The reference model.")],
    other: Annotated[str, typer.Argument(metavar="OTHER", help="The changed one, or BASE again.")],
    source: "Source",
    load_options: LoadKeywords,
    base_options: LoadKeywords,
    other_options: LoadKeywords,
    as_json: Annotated[bool, output_flag("Print one JSON object.", "--json")] = False,
    html: Annotated[
        Path | None, output_flag("Write a page of the tokens that differ most.", metavar="PAGE")
    ] = None,
    output: Output = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    output_key: OutputKey = "comparison",
    skip_invalid: SkipInvalid = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Measure the KL divergence, top-1 agreement and change in perplexity between two models."""
    from logitpack.jobs.differences import Differences, labelled
    from logitpack.jobs.job import Job
    from logitpack.jobs.tasks.comparing import Comparing
    from logitpack.jobs.writing.destination import Destination
    from logitpack.jobs.writing.files import check_target
    from logitpack.jobs.writing.jsonl import to_json
    from logitpack.jobs.writing.worst_tokens import save_worst_tokens

    _check_outputs(output, html, resume)
    if html is not None:
        check_target(html, source, may_exist=overwrite or resume, remedy=_REMEDY)
    task = Comparing(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        labels=source.columns.labels,
        join=source.columns.join,
    )
    destination = Destination(output, source, resume=resume, overwrite=overwrite)
    job = Job(source, task) if output is None else destination.start(source, task)
    sides = (base, load_options | base_options), (other, load_options | other_options)
    if sides[0] == sides[1]:
        logger.warning("warning: both sides are the same; a flag such as --other-dtype changes one")
    _check_vocabularies(sides)
    totals = Differences()

    def counted(batches: Iterable[list[Scored]]) -> Iterator[list[Scored]]:
        for batch in batches:
            for scored in batch:
                totals.add(task.result(scored, model))
            yield batch

    with (
        logitpack.load(base, **sides[0][1]) as model,
        logitpack.load(other, **sides[1][1]) as other_model,
        summarising(job, model),
    ):
        job.task = replace(task, other=other_model)
        job.fit_to(model)
        batches = run_with_progress(job, model)
        if resume and destination.file is not None:
            destination.write(job, batches, model)
            for result in destination.file.results(task.key):  # with the rows of earlier runs
                totals.add(result)
        elif output is not None:
            destination.write(job, counted(batches), model)
        else:
            for _ in counted(batches):
                pass
        if not totals.all_text.tokens:
            fault = f"; {job.counts.first_fault}" if job.counts.skipped else ""
            raise InputError(f"{source.name} has no text to compare on{fault}")

        figures = totals.figures() | {"window": min(model.max_length, other_model.max_length)}
        lines = labelled(figures)
        if as_json:
            print(to_json(figures | {"base": model.info, "other": other_model.info}))
        else:
            print_figures(lines)
        if html is not None:
            check_target(html, source, may_exist=overwrite or resume, remedy=_REMEDY)
            title = f"{_named(other, other_options)} against {_named(base, base_options)}"
            save_worst_tokens(html, title, lines, totals.worst, model.tokenizer)


def _check_outputs(output: Path | None, html: Path | None, resume: bool) -> None:
    if str(output) == "-":
        raise InputError("the totals go to standard output; give -o a file for the rows")
    if resume and str(output).lower().endswith(".csv"):
        raise InputError("the totals cannot be resumed from a CSV file; write .jsonl or .parquet")
    if output is not None and html is not None and output.resolve() == html.resolve():
        raise InputError("-o and --html name the same file; give each its own")


def _check_vocabularies(sides: Iterable[tuple[str, LoadKeywords]]) -> None:
    """Refuse different vocabularies before any weights are fetched."""
    from logitpack.api.comparison import check_vocabularies
    from logitpack.checkpoints.saved import SavedModel
    from logitpack.families import describe
    from logitpack.text.loading import load_tokenizer

    found: list[Any] = []
    for name, options in sides:
        saved = SavedModel(name, options.get("revision"), gguf_file=options.get("gguf_file"))
        if saved.adapter or "adapter" in options:
            return  # An adapter may resize the vocabulary, which shows only as it loads.
        places = () if saved.gguf else (saved.location,)
        tokenizer = load_tokenizer(options.get("tokenizer"), *places)
        found.append((describe(saved.config).architecture.vocab, tokenizer))
    check_vocabularies(*found)


def _named(name: str, options: LoadKeywords) -> str:
    return f"{name} ({', '.join(map(str, options.values()))})" if options else name
