"""`logitpack compare`: how far one model's predictions on a corpus are from another's."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from logitpack.cli.figures import labelled_differences
from logitpack.cli.file_options import (
    BatchRows,
    OutputKey,
    SkipInvalid,
    file_flags,
    output_flag,
)
from logitpack.cli.jobs import Files
from logitpack.cli.options import LoadKeywords, load_flags
from logitpack.cli.tables import print_figures
from logitpack.errors import InputError
from logitpack.jobs import BATCH_ROWS

app = typer.Typer()
logger = logging.getLogger("logitpack")


@app.command()
@load_flags(side="other")
@load_flags(side="base")
@load_flags()
@file_flags("chat_template_kwargs", "messages_column", "chosen_column", "rejected_column", "labels")
def compare(
    *,
    base: Annotated[str, typer.Argument(metavar="BASE", help="The reference model.")],
    other: Annotated[str, typer.Argument(metavar="OTHER", help="The changed one, or BASE again.")],
    files: Files,
    load_options: LoadKeywords,
    base_options: LoadKeywords,
    other_options: LoadKeywords,
    as_json: Annotated[bool, output_flag("Print one JSON object.", "--json")] = False,
    html: Annotated[
        Path | None, output_flag("Write a page of the tokens that differ most.", metavar="PAGE")
    ] = None,
    output_key: OutputKey = "comparison",
    skip_invalid: SkipInvalid = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Measure the KL divergence, top-1 agreement and change in perplexity between two models."""
    from logitpack.cli.pages import worst_tokens_page
    from logitpack.jobs.reports import Differences
    from logitpack.jobs.tasks import Comparing
    from logitpack.jobs.write import to_json

    task = Comparing(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        labels=files.corpus.columns.labels,
        join=files.corpus.columns.join,
    )
    sides = [(base, load_options | base_options), (other, load_options | other_options)]
    if sides[0] == sides[1]:
        logger.warning("warning: both sides are the same; a flag such as --other-dtype changes one")
    totals = Differences()
    with files.job(task, streams="", page=html) as job:
        _check_vocabularies(sides)
        summary = files.run(job, sides, add=totals.add)
    if not totals.all_text.tokens:
        raise InputError(f"{job.name} has no text to compare on{job.first_fault}")
    figures = totals.figures() | {"window": min(info["max_length"] for info in summary.infos)}
    lines = labelled_differences(figures)
    if as_json:
        print(to_json(figures | dict(zip(("base", "other"), summary.infos, strict=True))))
    else:
        print_figures(lines)
    if html is not None:
        title = f"{_named(other, other_options)} against {_named(base, base_options)}"
        files.save_page(html, job, worst_tokens_page(title, lines, totals.worst, summary.tokenizer))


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
