"""`logitpack perplexity`: the totals of a corpus, each with its definition."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from logitpack.cli.file_options import BosPerWindow, SkipInvalid, file_flags
from logitpack.cli.jobs import loaded
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.cli.progress import run_with_progress
from logitpack.cli.tables import print_figures
from logitpack.errors import InputError

if TYPE_CHECKING:
    from logitpack.jobs.reading.source import Source

app = typer.Typer()

_REMEDY = "--overwrite replaces it"


@app.command()
@load_flags()
@file_flags("chat_template_kwargs", "messages_column")
def perplexity(
    *,
    name: ModelArgument,
    source: "Source",
    load_options: LoadKeywords,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Write a page with each token shaded by its surprisal."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace OUT if it exists.")
    ] = False,
    skip_invalid: SkipInvalid = False,
    bos_per_window: BosPerWindow = False,
) -> None:
    """Measure the token, word and byte perplexity of all the text in a file."""
    from logitpack.jobs.job import Job
    from logitpack.jobs.tasks.scoring import Scoring
    from logitpack.jobs.totals import Totals, labelled, not_a_corpus
    from logitpack.jobs.writing.files import check_target
    from logitpack.jobs.writing.page import Page

    if html is not None:
        check_target(html, source, may_exist=overwrite, remedy=_REMEDY)
    scoring = Scoring(bos_per_window=bos_per_window, skip_invalid=skip_invalid)
    job = Job(source, scoring, not_a_corpus)
    with loaded(job, name, load_options) as model:
        if model.labels:
            raise InputError(
                f"{name} is a classifier, which gives tokens no probabilities and so has no "
                "perplexity; logitpack score gives its logits or rewards"
            )
        totals, page = Totals(), Page(model.tokenizer)
        for batch in run_with_progress(job, model):
            for scored in batch:
                totals.add(scored)
                if html is not None:
                    page.add(scored)
        if not totals.tokens:
            fault = f"; {job.counts.first_fault}" if job.counts.skipped else ""
            raise InputError(f"{source.name} has no text to score{fault}")

        figures = totals.figures(window=model.max_length)
        lines = labelled(figures)
        if as_json:
            print(json.dumps(figures))
        else:
            print_figures(lines)
        if html is not None:
            # Another run may have written the page while this one was scoring.
            check_target(html, source, may_exist=overwrite, remedy=_REMEDY)
            page.save(html, f"{Path(source.name).name}, scored by {name}", lines)
