"""`logitpack perplexity`: the totals of a corpus, each with its definition."""

import json
from pathlib import Path
from typing import Annotated

import typer

from logitpack.cli.figures import labelled_totals
from logitpack.cli.file_options import (
    BatchRows,
    BosPerWindow,
    OutputKey,
    SkipInvalid,
    file_flags,
    output_flag,
)
from logitpack.cli.jobs import Files
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.cli.tables import print_figures
from logitpack.errors import InputError
from logitpack.jobs import BATCH_ROWS

app = typer.Typer()


@app.command()
@load_flags()
@file_flags("chat_template_kwargs", "messages_column")
def perplexity(
    *,
    name: ModelArgument,
    files: Files,
    load_options: LoadKeywords,
    as_json: Annotated[bool, output_flag("Print one JSON object.", "--json")] = False,
    html: Annotated[
        Path | None,
        output_flag("Write a page with each token shaded by its surprisal.", metavar="PAGE"),
    ] = None,
    output_key: OutputKey = "score",
    skip_invalid: SkipInvalid = False,
    bos_per_window: BosPerWindow = False,
    batch_rows: BatchRows = BATCH_ROWS,
) -> None:
    """Measure the token, word and byte perplexity of all the text in a corpus."""
    from logitpack.cli.pages import Page
    from logitpack.jobs.reports import Totals
    from logitpack.jobs.tasks import Perplexity

    if html and files.resume:
        raise InputError("--html shows the first tokens of this run; leave out --html or --resume")
    task = Perplexity(
        key=output_key,
        skip_invalid=skip_invalid,
        batch_rows=batch_rows,
        bos_per_window=bos_per_window,
    )
    totals, page = Totals(), Page()
    with files.job(task, streams="", page=html) as job:
        summary = files.run(job, [(name, load_options)], page.add if html else None, totals.add)
    if not totals.tokens:
        raise InputError(f"{job.name} has no text to score{job.first_fault}")
    figures = totals.figures(window=summary.infos[0]["max_length"])
    lines = labelled_totals(figures)
    if as_json:
        print(json.dumps(figures))
    else:
        print_figures(lines)
    if html is not None:
        files.save_page(html, job, page.render(f"{Path(job.name).name}, scored by {name}", lines))
